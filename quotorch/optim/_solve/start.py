"""The first evaluation of a cost. It checks for the usual mistakes, and explains them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from quotorch.optim._solve.chart import QuotientChart
from quotorch.optim._solve.problem import Iterate, Problem
from quotorch.optim._solve.scalars import norm


def first_iterate(problem: Problem, points: list[Tensor]) -> Iterate:
    cost = problem.call(points)
    if not cost.isfinite():
        what = "cost" if problem.penalty is None else "cost or a constraint"
        raise ValueError(f"the {what} is {cost.item()} at the start: start from a point where it is finite")
    problem.note_precision(cost.dtype)
    if problem.has_second_derivatives and any(custom_functions(cost)):
        problem.has_second_derivatives = problem.second_order = False
    start = Iterate(problem, points, cost.item(), problem.differentiate(cost, points, allow_unused=False))
    for variable, gradient in zip(problem.variables, start.euclidean, strict=True):
        if not gradient.isfinite().all():
            raise ValueError(
                f"the cost's gradient for {variable.name} is not finite at the start: start elsewhere, "
                "such as away from a square root or a norm of zero"
            )
    if _sees_a_basis(start):  # at a solution, that may be all rounding
        refuse_dependence_on_a_basis(start)
    problem.best_value, problem.best_points = start.value, points
    start.measure_gradient()
    return start


def scaled_down(start: Iterate) -> Iterate | None:
    """The start with smaller factors, if they are far too large for the data. Else None.

    The gradient does not shrink such factors evenly: it leaves a few huge rows, in a valley with no end in
    sight. They are too large for as long as the cost grows with their fourth power, and not their square.
    """
    problem = start.problem
    scalable = [one.chart is QuotientChart for one in problem.variables]
    if not any(scalable):
        return None
    values, trials = [start.value], [start.points]
    while len(values) < 3 or values[-3] - values[-2] > 100 * (values[-2] - values[-1]) > 0:
        trials.append([x / 4 if scales else x for x, scales in zip(trials[-1], scalable, strict=True)])
        values.append(problem.call(trials[-1]).item())
        if not values[-1] < values[-2]:
            break
    return problem.evaluate(trials[-3], None) if len(trials) > 3 else None


def refuse_dependence_on_a_basis(at: Iterate) -> None:
    """No step on Grassmann turns the basis, so such a cost would end at no minimum. This looks nearby."""
    if any(
        hasattr(one.manifold, "proj_vertical") and not one.chart.preconditions for one in at.problem.variables
    ):
        u, best = at.tangent_(at.space.noise(seed=2)), (at.problem.best_value, at.problem.best_points)
        nearby = at.step(u, 0.1 / (norm(u) or 1.0))
        at.problem.best_value, at.problem.best_points = best
        if nearby is not None and norm(u) > 1e-3 and (name := _sees_a_basis(nearby)):
            raise depends_on_a_basis(name)


def depends_on_a_basis(name: str) -> ValueError:
    return ValueError(f"the cost depends on the basis of {name} and not only on its span: use Stiefel")


def _sees_a_basis(at: Iterate) -> str | None:
    for variable, chart in zip(at.problem.variables, at.charts, strict=True):
        if hasattr(variable.manifold, "proj_vertical") and not chart.preconditions:
            ignored = variable.manifold.proj_vertical(chart.x, chart.euclidean)
            if norm(ignored) > math.sqrt(at.problem.eps) * norm(chart.euclidean):
                return variable.name
    return None


def custom_functions(cost: Tensor) -> Iterator[Any]:
    """An `autograd.Function` may drop out of a second derivative with no error, as one in NumPy does."""
    return (node for node in nodes_of(cost) if isinstance(node, torch.autograd.function.FunctionCtx))


def nodes_of(cost: Tensor) -> Iterator[Any]:
    nodes: list[Any] = [cost.grad_fn]
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            yield node
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
