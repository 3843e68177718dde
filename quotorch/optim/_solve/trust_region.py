"""Riemannian trust regions with truncated conjugate gradients (Absil, Baker and Gallivan, 2007).

The region is a ball in the manifold's metric. The inner solve gets more exact as the gradient falls,
which makes convergence superlinear.
"""

import math

import torch
from torch import Tensor

from quotorch.optim._solve.problem import Iterate
from quotorch.optim._solve.scalars import dot, norm

_MOST_REJECTIONS = 30
_MOST_PRODUCTS = 2000
# The order of convergence is one more than this. At 1, the inner solve would follow the faint negative
# curvature along a set of equal minima, such as a quotient's orbit (Rebjock and Boumal, 2024).
_FORCING = 0.75


class TrustRegion:
    patience = 15

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.radius = 1.0
        self.steepest = 0.0

    def step(self, at: Iterate) -> Iterate | None:
        self.steepest = max(self.steepest, at.gradient_norm)
        # A shorter step would be rounded away.
        radius = max(self.radius, 30 * at.problem.eps * at.size / (norm(at.steepest_descent()) or 1.0))
        forcing = min(0.1, (at.gradient_norm / self.steepest) ** _FORCING)
        goal = max(forcing, 0.1 * self.tolerance / at.gradient_norm)
        for _ in range(_MOST_REJECTIONS):
            u, length, predicted = truncated_cg(at, radius, goal, _MOST_PRODUCTS)
            if not predicted > 0:
                break
            end = at.step(u, 1.0)
            agreement = -math.inf if end is None else _fall(at, end, u) / predicted
            if not agreement >= 0.25:
                radius = length / 4
            elif agreement > 0.75 and length == radius:
                radius *= 3
            if agreement > 0.1:
                self.radius = radius
                return end
        return None


def truncated_cg(at: Iterate, radius: float, goal: float, most: int) -> tuple[Tensor, float, float]:
    """Minimize the quadratic model within the radius, until its gradient has fallen to the share `goal`.

    Return the step, its length and the model's fall.
    """
    # Solve for a gradient scaled to length one, so that no square overflows or underflows.
    unit = at.steepness
    bound = (radius / unit) * (radius / unit)
    goal = max(goal, at.gradient_rounding)
    residual, direction = at.differential / unit, at.steepest_descent()
    u, fall, square = torch.zeros_like(residual), 0.0, 1.0
    uu, ud, dd = 0.0, 0.0, 1.0  # the metric's products of u and the direction, kept by recurrence
    for _ in range(min(2 * len(u), most)):
        product, curvature = at.hessian_and_curvature(direction)
        if not math.isfinite(curvature):
            curvature = 0.0  # no Hessian here: trust the slope alone
        along = square / curvature if curvature > 0 else math.inf
        reach = uu + along * (2 * ud + along * dd)
        if not reach < bound:
            along = (math.sqrt(ud * ud + dd * (bound - uu)) - ud) / dd
            fall += along * (square - along * curvature / 2)
            return u.add_(direction, alpha=along).mul_(unit), radius, fall * unit * unit
        u.add_(direction, alpha=along)
        uu, fall = reach, fall + along * square / 2
        residual.add_(product, alpha=along)
        preconditioned = at.precondition(residual)
        before, square = square, dot(residual, preconditioned)
        if not square > goal * goal:
            break
        weight = square / before
        direction = at.tangent_(direction.mul_(weight).sub_(preconditioned))
        ud, dd = weight * (ud + along * dd), square + weight * weight * dd
    return u.mul_(unit), math.sqrt(uu) * unit, fall * unit * unit


def _fall(start: Iterate, end: Iterate, u: Tensor) -> float:
    """How much a step lowered the cost. Where rounding hides that, it is estimated from the two slopes."""
    slope, fall = end.slope(u), start.value - end.value
    if not math.isfinite(slope):
        start.problem.last_non_finite = start.problem.evaluations
        return -math.inf
    if abs(fall) > start.noise:
        return fall
    if start.gradient_rounding > 0.01 and end.measure_gradient() >= start.gradient_norm:
        return 0.0  # the slopes are mostly rounding too
    return -(start.slope(u) + slope) / 2
