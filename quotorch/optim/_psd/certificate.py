"""Whether a factor is a global minimum."""

import math

from torch import Tensor

from quotorch.optim._psd.dual import Dual
from quotorch.optim._psd.objective import Objective, value_and_gradient
from quotorch.optim._psd.spectrum import FAILURE_PROBABILITY, Spectrum

_FLOOR = 1e-12  # of the cost's scale: a value under that counts as zero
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
        self.value, self.scale = objective.cost(U).item(), cost_scale(objective, U) if dual.trace else 0.0
        self.is_strict, self.is_zero = (
            objective.domain.trace is not None,
            abs(self.value) <= _FLOOR * self.scale,
        )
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


def cost_scale(objective: Objective, U: Tensor) -> float:
    """The size of the cost's terms, ‖∇f·R‖·‖R‖, at a random factor R that is like U."""
    R = objective.domain.random(U.shape[1], U.norm().item() or 1.0)
    scale = (value_and_gradient(objective.cost, R)[1].norm() * R.norm()).item() / 2
    return scale if 0 < scale < math.inf else 1.0


def _new_directions(U: Tensor, lowest: Spectrum, negative: float) -> Tensor:
    """The more negative a direction is, the longer."""
    lengths = U.norm(dim=0)
    inside = ((U / lengths.where(lengths > 0, 1.0)).T @ lowest.vectors).square().sum(0)
    is_new = (lowest.values < negative) & (inside < lowest.vectors.square().sum(0) / 2)
    values = lowest.values[is_new]
    return lowest.vectors[:, is_new] * (values / values[:1]).sqrt()
