"""Linear solves with the Hessians of a batch, and the tests of a minimum that follow from them.

Conjugate gradients on a random right side are Lanczos's method with no eigenproblem to solve: one of their
directions curves down as soon as a Ritz value is negative (Royer, O'Neill and Wright, 2020).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quotorch.optim._solve.batch import Iterates, all_finite, dots, norms, or_one
from quotorch.optim._solve.run import _MOST_PRODUCTS
from quotorch.optim._solve.second_order import _MOST_TRIALS


class Solve(NamedTuple):
    """Curvatures are the Hessian's along the directions that were taken, in the metric."""

    u: Tensor
    is_solved: Tensor
    rounding: Tensor  # the error of a curvature
    lowest: Tensor
    lowest_direction: Tensor  # of length one in the metric


def solve(
    at: Iterates, right: Tensor, which: Tensor, goal: Tensor | float, most: int, shift: Tensor | None = None
) -> Solve:
    """Solve (H + shift·metric)u = right, until the residual has fallen to the share `goal`.

    Without a shift, a problem also ends once its Hessian shows itself singular.
    """
    residual = at.project_covector(at.project_covector(right.where(which, 0)))  # it may be mostly normal
    unit = or_one(norms(residual))
    residual = covector = residual / unit  # `covector` is the metric's product with `direction`
    direction = at.precondition(residual)
    square = dots(residual, direction)
    enough, is_active = goal * goal * square, square > 0
    u, lowest_direction = torch.zeros_like(right), torch.zeros_like(right)
    lowest, rounding = torch.full_like(square, torch.inf), torch.zeros_like(square)
    for _ in range(most):
        if not is_active.any():
            break
        product, length = at.hessian(direction, is_active), dots(direction, covector).sqrt()
        curvature = dots(direction, product) / length.square()
        is_lowest = is_active & (curvature < lowest)
        lowest, lowest_direction = (
            curvature.where(is_lowest, lowest),
            (direction / length).where(is_lowest, lowest_direction),
        )
        rounding = torch.maximum(rounding, 100 * at.problem.eps * curvature).where(is_active, rounding)
        if shift is None:
            is_active = is_active & (lowest > rounding)
        else:
            product = product + shift * covector
        along = square / dots(direction, product)
        is_active = is_active & along.isfinite() & all_finite(product)
        u = (u + along * direction).where(is_active, u)
        residual = at.project_covector((residual - along * product).where(is_active, 0))
        ascent = at.precondition(residual)
        before, square = square, dots(residual, ascent).where(is_active, square)
        is_active = is_active & (square > enough)
        weight = (square / before).where(is_active, 0)
        direction, covector = ascent + weight * direction, residual + weight * covector
    return Solve(u * unit, square <= enough, rounding, lowest, lowest_direction)


def newton_step(at: Iterates, which: Tensor, least_size: Tensor) -> tuple[Tensor, Tensor]:
    """Newton's step, and the fall that it predicts. The shift keeps it within the point's size."""
    shift = norms(at.ascent) / torch.maximum(at.size, least_size)
    goal = at.gradient_rounding.clamp_min(100 * at.problem.eps)
    found = solve(at, -at.differential, which, goal, 25, shift)
    curves_down = found.lowest < -torch.maximum(3 * shift, found.rounding)  # then the model has no minimum
    u = at.scaled(found.lowest_direction, 1.0).where(curves_down | (norms(found.u) == 0), found.u)
    slope = at.slope(u)
    return u * -slope.sign(), slope.abs() / 2


def size_along(at: Iterates, u: Tensor) -> Tensor:
    """The size of the entries that `u` moves. One huge entry must not make the others' steps look short."""
    sizes = at.extent.abs()
    typical = sizes.sort(1).values[:, (sizes.shape[1] - 1) * 3 // 4, None]
    return dots(sizes.minimum(10 * typical.where(typical > 0, torch.inf)), u.abs() / or_one(norms(u)))


def leave_saddles(at: Iterates, which: Tensor, noise: Tensor) -> Tensor:
    """The points, with a lower one for each problem that is at a saddle or on a ridge."""
    eps, most = at.problem.eps, min(_MOST_PRODUCTS, 2 * at.x.shape[1])
    of_symmetry = 3 * norms(at.ascent) / at.size  # along one, the curvature is as large as the gradient left
    found = solve(at, at.space.noise(seed=0), which, max(1e-6, 100 * eps), most, of_symmetry)
    u = found.lowest_direction
    length = torch.maximum(at.size / or_one(norms(u)), (1000 * noise / -found.lowest).sqrt())
    u = (u * length).where(at.slope(u) <= 0, -u * length)
    fall = -found.lowest * length * length / 2
    x = lower_along(at, u, fall, which & (found.lowest < -of_symmetry), noise, order=2)
    for sign in (1, -1):  # a step each way leaves a kink or a saddle that no curvature shows
        u = at.random_step(sign * eps**0.25, seed=1)
        nearby = at.moved(u, which & (x == at.x).all(1, keepdim=True))
        x = nearby.where(at.value - at.problem.values(nearby) > 2 * at.slope(u).abs() + 10 * noise, x)
    return x


def lower_along(at: Iterates, u: Tensor, fall: Tensor, which: Tensor, noise: Tensor, *, order: int) -> Tensor:
    """The end of the longest step t·u that achieves a quarter of t^order·fall, or else `at.x`."""
    x = at.x
    for _ in range(_MOST_TRIALS):
        which = which & (fall > noise)
        if not which.any():
            break
        end = at.moved(u, which)
        is_lower = which & (at.value - at.problem.values(end) > torch.maximum(fall / 4, noise))
        x, which, u, fall = end.where(is_lower, x), which & ~is_lower, u / 3, fall / 3**order
    return x


def arrive(at: Iterates, x: Tensor) -> tuple[Iterates, Tensor]:
    """The iterates at the points `x`, where those are finite, and which problems have moved."""
    has_moved = (x != at.x).any(1, keepdim=True)
    if not has_moved.any():
        return at, has_moved
    end = at.problem.iterates(x, at)
    return at.replaced(has_moved & end.is_finite, end), has_moved & end.is_finite
