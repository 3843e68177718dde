"""The first evaluation of a batch, and the checks that its problems are independent."""

import torch
from torch import Tensor

from quotorch.optim._solve.batch import Batch, Iterates
from quotorch.optim._solve.chart import BatchQuotientChart
from quotorch.optim._solve.start import custom_functions, depends_on_a_basis
from quotorch.optim._solve.variables import Variable


def count_of_problems(variables: list[Variable]) -> int:
    for one in variables:
        if one.parameter.dim() == 0 or len(one.parameter) != len(variables[0].parameter):
            raise ValueError(
                f"every parameter's first dimension must count the problems, and that of {one.name} does "
                "not: give each problem its own copy. Problems that share a parameter are one, for `minimize`"
            )
    return len(variables[0].parameter)


def first_iterates(batch: Batch, x: Tensor) -> Iterates:
    points = [one.start(point) for one, point in zip(batch.variables, batch.space.split(x), strict=True)]
    costs = batch.costs(points)
    batch.note_precision(costs.dtype)
    batch.has_second_derivatives = not any(custom_functions(costs))
    start = batch.iterates(batch.space.join(points), allow_unused=False)
    _refuse_joint_points(start)
    _refuse_dependence_on_a_basis(start)
    return start


def _refuse_dependence_on_a_basis(at: Iterates) -> None:
    """It looks nearby, as the gradient at a solution may be all rounding."""
    if any(hasattr(one.manifold, "proj_vertical") for one in at.problem.variables):
        nearby = at.step(at.random_step(0.1, seed=2), at.is_finite)
        for one, which in nearby.vertical_slopes(100 * nearby.rounding / nearby.size):
            if not one.chart.preconditions and which.any():
                raise depends_on_a_basis(one.name)


def _refuse_joint_points(at: Iterates) -> None:
    """A step of the odd problems must have no part in the even ones, as it has in the rows of one frame."""
    is_odd, space = _bit_of_place(at, 0), at.space
    steps = zip(space.variables, at.points, space.split(space.noise(seed=5).where(is_odd, 0)), strict=True)
    tangents = [u if one.manifold is None else one.manifold.proju(x.clone(), u) for one, x, u in steps]
    for one, piece in zip(space.variables, space.split(space.join(tangents).where(~is_odd, 0)), strict=True):
        if piece.any():
            raise ValueError(
                f"the manifold of {one.name} ties the entries of its first dimension together, so that "
                "cannot count the problems: give a batch of points, such as (k, n, p)"
            )


def check_independence(at: Iterates) -> Tensor:
    """Refuse a cost that mixes the problems. Return which of them have a cost that is not repeatable.

    Half of the problems move, and the others must keep their costs. The halves follow each bit of a
    problem's place in turn, so that every pair of problems is parted once.
    """

    def has_changed(x: Tensor) -> Tensor:
        return at.is_finite & ~((at.problem.values(x) - before).abs() <= at.rounding)

    before, nearby = at.problem.values(at.x), at.moved(at.random_step(0.1, seed=2), at.is_finite)
    is_noisy, is_mixed = has_changed(at.x), torch.zeros_like(at.is_finite)
    for bit in range((len(at.x) - 1).bit_length()):
        for stays in (half := _bit_of_place(at, bit), ~half):
            is_mixed |= stays & has_changed(at.x.where(stays, nearby))
    if (is_mixed := is_mixed & ~is_noisy).any():
        raise ValueError(
            f"the cost mixes the problems: that of problem {is_mixed.int().argmax().item()} changed when "
            "only others moved. Look for a sum, a mean or a broadcast across the first dimension, or for a "
            "batch norm that needs `model.eval()`. Problems that are coupled are one, for `minimize`"
        )
    return is_noisy


def scaled_down(start: Iterates, which: Tensor) -> Tensor:
    """The points, with smaller factors where those are far too large, as in `start.scaled_down`."""
    batch, x = start.problem, start.x
    if not any(one.chart is BatchQuotientChart for one in batch.variables):
        return x
    quarter = torch.ones_like(x[:1])
    for one, piece in zip(batch.variables, quarter.split(batch.space.sizes, 1), strict=True):
        piece.fill_(0.25 if one.chart is BatchQuotientChart else 1.0)
    first, second, scaled = start.value, batch.values(x * quarter), x
    while which.any():
        third = batch.values(scaled * quarter * quarter)
        which = which & (first - second > 100 * (second - third)) & (second > third)
        first, second, scaled = second, third, (scaled * quarter).where(which, scaled)
    return scaled


def _bit_of_place(at: Iterates, bit: int) -> Tensor:
    return (torch.arange(len(at.x), device=at.x.device).unsqueeze(1) >> bit) % 2 == 1
