"""Whether a factor is a global minimum."""

import math

import torch
from torch import Tensor

from quotorch.optim._psd.dual import Dual
from quotorch.optim._psd.objective import Objective, value_and_gradient
from quotorch.optim._psd.spectrum import FAILURE_PROBABILITY, Spectrum

_FLOOR = 1e-12  # of the cost's scale: the gap that is allowed where the value is zero but for rounding
_NOT_ZERO = 1e-200


class Certificate:
    """The Lagrangian's bound at a factor U whose columns are orthogonal.

    Attributes:
        allowed: the gap that is asked for, in the cost's units.
        error: the gap that is proved. With no trace given, it is for matrices of no larger trace than X's.
        slack: how far the value may lie under the optimum, as the equalities are not met exactly.
        excess: the factor by which the worst test is missed. The certificate holds if it is at most one.
        directions: up to `count`, outside U's span, where S is more negative than U's inaccuracy explains.
    """

    def __init__(self, objective: Objective, U: Tensor, gap: float, count: int) -> None:
        self.dual = dual = Dual(objective.lagrangian, U, objective.domain)
        self.value, self.scale = objective.cost(U).item(), _local_scale(objective, U)
        self.is_strict = objective.domain.trace is not None
        of_the_point = (1000 * torch.finfo(U.dtype).eps) ** 2 * self.scale
        self.is_zero = abs(self.value) <= min(100 * dual.rounding + of_the_point, _FLOOR * self.scale)
        self.allowed = _FLOOR * self.scale if self.is_zero else gap * abs(self.value)
        self.tolerance = max(self._eigenvalue_tolerance(gap), _NOT_ZERO)
        negative = -max(self.tolerance, 3 * dual.residual / (dual.trace or 1.0))
        lowest = dual.lowest(count, wanted=-self.tolerance, negative=negative)
        self.directions = _new_directions(U, lowest, negative)
        bound = dual.bound(lowest.bound, dual.trace)
        self.bound = bound if self.is_strict else -math.inf
        self.error = self.value - bound if self.is_strict else max(self.value - bound, dual.residual)
        self.slack = 2 * abs(dual.value - self.value)  # yᵀh, or twice that if no X of full rank is feasible
        self.excess = max(self.error, self.slack) / (self.allowed or _NOT_ZERO)
        if not self.is_strict:
            self.excess = max(self.excess, -lowest.bound / self.tolerance)
            if self.excess <= 1 and (better := self._refutations(objective, U, count)).numel():
                self.directions, self.excess = better, 2.0

    def _refutations(self, objective: Objective, U: Tensor, count: int) -> Tensor:
        """The directions along which the cost still falls by more than the gap.

        An eigenvalue that is small beside G and the trace may matter, if X's rows are in different units.
        """
        noise = 100 * torch.finfo(U.dtype).eps * self.dual.norm * math.sqrt(len(U))
        _, values, vectors = self.dual.lowest(count, wanted=-self.tolerance, negative=-noise)
        fall, value = max(self.allowed, self.dual.rounding, _NOT_ZERO), objective.penalized(U)
        columns = (vectors * (2 * fall / -values).sqrt())[:, values < -noise]
        falls = [value - objective.penalized(torch.cat([U, one[:, None]], 1)) > fall for one in columns.T]
        return vectors[:, values < -noise][:, torch.stack(falls)] if falls else columns

    def _eigenvalue_tolerance(self, gap: float) -> float:
        dual = self.dual
        room = max(dual.bound(0.0, 0.0) - (self.value - self.allowed), self.allowed / 2, dual.rounding)
        for_the_gap = 0.99 * room / dual.trace if dual.trace else math.inf
        # A small trace excuses any eigenvalue. So if the trace is free, it must be small beside G as well.
        beside_gradient = gap * (dual.norm + self.scale / (dual.trace or 1.0))
        return for_the_gap if self.is_strict else min(for_the_gap, beside_gradient)

    def reason(self) -> str:
        """What the certificate says, once it holds."""
        if self.is_strict:
            text = f"Certified: no feasible matrix has a cost that is lower by more than {self.allowed:.2g}."
        else:
            text = (
                "Certified to a tolerance, as there is no strict bound without a given trace: the dual "
                f"matrix S has no eigenvalue under {-self.tolerance:.2g}, and ‖SL‖·‖L‖ ≤ {self.allowed:.2g}."
            )
        if self.is_zero:
            text += " As the optimum is zero, that is an absolute floor and no relative gap."
        if not self.dual.is_dense:
            text += f" The proof is probabilistic: it fails with a chance under {FAILURE_PROBABILITY:g}."
        return text


def _local_scale(objective: Objective, U: Tensor) -> float:
    """The size of the cost's terms near U: ‖U‖² times its curvature in a random direction."""
    share = torch.finfo(U.dtype).eps ** (1 / 3)
    nearby = U + objective.domain.noise(U.shape[1]) * (share * U.norm() / math.sqrt(U.numel()))
    here, there = (value_and_gradient(objective.cost, one)[1] for one in (U, nearby))
    return ((there - here).norm() * U.norm()).nan_to_num(0, 0).item() / share / 2


def _new_directions(U: Tensor, lowest: Spectrum, negative: float) -> Tensor:
    """The more negative a direction is, the longer."""
    lengths = U.norm(dim=0)
    inside = ((U / lengths.where(lengths > 0, 1.0)).T @ lowest.vectors).square().sum(0)
    is_new = (lowest.values < negative) & (inside < lowest.vectors.square().sum(0) / 2)
    values = lowest.values[is_new]
    return lowest.vectors[:, is_new] * (values / values[:1]).sqrt()
