"""Nonlinear conjugate gradients, by the rule of Hestenes and Stiefel, with the metric as preconditioner."""

from torch import Tensor

from quotorch.optim._solve.line_search import Step, search
from quotorch.optim._solve.problem import Iterate


class ConjugateGradients:
    patience = 60

    def __init__(self) -> None:
        self.last: tuple[Step, Tensor] | None = None  # the last step, and the differential at its start

    def step(self, at: Iterate) -> Iterate | None:
        found = None if self.last is None else self._conjugate_step(at, *self.last)
        found = found or search(at, at.steepest_descent(), 1.0, flatness=0.1)
        self.last = None if found is None else (found, at.differential)
        return None if found is None else found.end

    def _conjugate_step(self, at: Iterate, last: Step, differential: Tensor) -> Step | None:
        curvature = last.last_slope - last.first_slope
        change = at.differential - differential
        weight = (at.ascent @ change).clamp_min(0) / curvature if curvature > 0 else 0.0
        direction = at.tangent_(last.direction * weight - at.ascent)
        slope = at.slope(direction)
        if not slope < 0:
            return None
        # Guess that the cost falls as much as it last did.
        return search(at, direction, last.length * last.first_slope / slope, flatness=0.1, slope=slope)
