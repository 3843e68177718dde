"""The first evaluation of a cost. It checks for the usual mistakes, and explains them."""

import math
import warnings

from quotorch.optim._solve.problem import Iterate, Problem, norm


def first_iterate(problem: Problem) -> Iterate:
    points = [variable.start() for variable in problem.variables]
    cost = problem.call(points)
    if not cost.isfinite():
        raise ValueError(f"the cost is {cost.item()} at the start: start from a point where it is finite")
    problem.note_precision(cost.dtype)
    gradients = problem.differentiate(cost, points, allow_unused=False)
    start = Iterate(problem, points, cost.item(), gradients)
    for variable, x, gradient, chart in zip(
        problem.variables, points, start.euclidean, start.charts, strict=True
    ):
        if not gradient.isfinite().all():
            raise ValueError(
                f"the cost's gradient for {variable.name} is not finite at the start: start elsewhere, "
                "such as away from a square root or a norm of zero"
            )
        if hasattr(variable.manifold, "proj_vertical"):
            ignored = variable.manifold.proj_vertical(x, gradient - chart.differential)
            if norm(ignored) > math.sqrt(problem.eps) * max(norm(gradient), 1.0):
                warnings.warn(
                    f"the cost depends on the basis of {variable.name} and not only on its span, so the "
                    "result may be no minimum: use Stiefel",
                    stacklevel=4,
                )
    problem.best_value, problem.best_points = start.value, points
    return start
