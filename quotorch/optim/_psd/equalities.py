"""Linear equalities h = 0, by the method of multipliers: one update after each round.

`minimize` can enforce equalities itself, but it then meets them fully at every rank, and starts its
multipliers anew each time. Here the rank, the accuracy and the multipliers improve together.
"""

import math

import torch
from torch import Tensor

from quotorch.optim._psd.dual import Dual
from quotorch.optim._psd.objective import Objective, value_and_gradient
from quotorch.optim._psd.spot_checks import spot_check

_PROBES = 16


class Equalities:
    """Sets the objective's multipliers and weights.

    Attributes:
        sizes: how much each equality varies among random matrices of rank one, of about the start's trace.
        violation: the largest, in units of those sizes, which shrink if X does.
        is_lagging: whether the last round failed to halve it.
    """

    def __init__(self, objective: Objective, U: Tensor) -> None:
        self.objective, self.domain = objective, objective.domain
        self.trace, self.violation, self.is_lagging = U.square().sum().item() or 1.0, math.inf, False
        length = math.sqrt(self.trace / self.domain.n)
        probes = torch.stack([objective.equalities(length * self.domain.noise(1)) for _ in range(_PROBES)])
        if probes.shape[1] != len(objective.equalities(U)):
            raise ValueError(
                "equalities must be a function of LLᵀ alone, but their number depends on L's width: for "
                "`L.sum(0)`, write `L.sum(0).square().sum()`"
            )
        sizes = (probes - probes.mean(0)).square().mean(0).sqrt()
        self.sizes = sizes.where(sizes > 0, probes[0].abs()).where(probes.any(0), 1.0)
        objective.multipliers = torch.zeros_like(sizes)
        objective.weights = 3 * _cost_scale(objective, U) / self.domain.n / self.sizes.square()

    def spot_check(self, A: Tensor, B: Tensor) -> None:
        shares = torch.from_numpy(self.domain.generator.standard_normal(len(self.sizes))).to(A) / self.sizes
        spot_check(lambda U: shares @ self.objective.equalities(U), A, B, self.domain, name="equalities")

    def update_multipliers(self, U: Tensor) -> None:
        h, before = self.objective.equalities(U), self.violation
        self.objective.multipliers = self.objective.multipliers + self.objective.weights * h
        shrinkage = min(1.0, U.square().sum().item() / self.trace) or 1.0
        self.violation = (h / self.sizes).abs().max().item() / shrinkage
        self.is_lagging = self.violation > before / 2

    def raise_penalty(self) -> None:
        self.objective.weights = self.objective.weights * 3

    def are_infeasible(self, U: Tensor) -> bool:
        """Whether a weighted sum of them is proved positive on the whole domain (Farkas's lemma).

        With no trace given, that is for traces up to a million times the present one.
        """
        shares = self.objective.equalities(U) / self.sizes.square()
        dual = Dual(lambda U: shares @ self.objective.equalities(U), U, self.domain)
        trace = self.domain.trace or 1e6 * max(dual.trace, self.trace)
        if not (room := dual.bound(0.0, trace)) > 0:
            return False
        return dual.bound(dual.lowest(1, wanted=-room / trace / 2, negative=-math.inf).bound, trace) > 0


def _cost_scale(objective: Objective, U: Tensor) -> float:
    """The size of the cost's terms, ‖∇f·R‖·‖R‖, at a random factor R that is like U."""
    R = objective.domain.random(U.shape[1], U.norm().item() or 1.0)
    scale = (value_and_gradient(objective.cost, R)[1].norm() * R.norm()).item() / 2
    return scale if 0 < scale < math.inf else 1.0
