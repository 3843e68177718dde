"""`minimize_each`: its options, and its result."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from quotorch._util.checks import check_count, check_positive
from quotorch.optim._solve.batch import Batch, all_finite, with_stand_ins
from quotorch.optim._solve.batch_run import STATES, BatchRun
from quotorch.optim._solve.batch_start import check_independence, count_of_problems, first_iterates
from quotorch.optim._solve.chart import BatchQuotientChart
from quotorch.optim._solve.implicit import Implicit
from quotorch.optim._solve.minimize import _solving
from quotorch.optim._solve.result import BatchResult
from quotorch.optim._solve.variables import Parameters, variables_of


def minimize_each(
    cost: Callable[[], Tensor],
    params: Parameters,
    *,
    tolerance: float | None = None,
    max_iterations: int = 1000,
    memory: int = 20,
    differentiable: bool = False,
) -> BatchResult:
    """Solve k independent problems together by L-BFGS, each with its own steps and its own stop.

    The parameters move in place, as under `minimize`, and "converged" means the same. A problem that fails
    gets its own status, and the others are solved. That includes a start that holds NaN, which is left as it
    is. A start with no nearest point on its manifold, such as a frame of zeros, raises a ValueError, and an
    exception in the cost ends the call: to fail one problem, return NaN for it.

    Args:
        cost: A function of no arguments that returns a real tensor of shape (k,). Its entry i may depend only
            on entry i of each parameter. A cost that is seen to mix the problems is refused.
        params: A tensor, or any mix of manifold and plain parameters. The first dimension of each is k.
        tolerance: The norm of the Riemannian gradient at which a problem counts as solved. By default it is
            solved once its parameters have come to rest, in any units.
        max_iterations: The most steps that a problem takes.
        memory: How many past steps each problem keeps. Each takes twice the parameters' memory in float64.
        differentiable: Put the solved parameters in the result's `solution`, with a graph, as `minimize`
            does. `value` gets a graph too. The backward pass raises if the loss uses a problem that has no
            gradient, so mask the loss by `converged`, or by `has_gradient`. A failed problem's entry of
            `solution` is finite and arbitrary, and if the loss's gradient for it is NaN, it counts as masked.
            The mask covers what the cost computes, and not what came before: keep NaN out of a network.

    Returns:
        A result whose `converged`, `value`, `gradient_norm` and `iterations` are tensors of shape (k,), on
            the parameters' device. Its `status` has one of `minimize`'s for each problem, and `evaluations`
            counts the calls of the cost. `has_gradient` is `converged`, without the problems in which a
            differentiable solve found a fault, such as a singular Hessian.
    """
    if not callable(cost):
        raise TypeError(f"cost is a {type(cost).__name__}: give a function, such as `lambda: losses(x)`")
    check_positive("tolerance", 0 if tolerance is None else tolerance, or_zero=True)
    check_count("max_iterations", max_iterations, least=0)
    check_count("memory", memory)
    variables = variables_of(params, ambient=False)
    batch = Batch(cost, variables, count_of_problems(variables), BatchQuotientChart)
    implicit = Implicit(batch, tolerance) if differentiable else None
    with _solving(batch):
        given = batch.space.join([one.given() for one in variables])
        can_start = all_finite(given)  # a manifold would refuse the whole batch for one NaN
        start = first_iterates(batch, with_stand_ins(given, can_start))
        if implicit is not None:
            implicit.begin(start.points)
        run = BatchRun(start, tolerance, max_iterations, min(memory, max_iterations + 1))
        run.set(check_independence(start), "noisy")
        run.set(~can_start, "non-finite")
        run.descend()
        run.set(check_independence(run.at) & can_start, "noisy")
        status = tuple(np.array(STATES, dtype=object)[run.state.flatten().cpu().numpy()])
        solution = None if implicit is None else implicit.solution(run.at.points, status)
        batch.write(batch.space.split(run.at.x.where(can_start, given)))
    is_known, converged = can_start & run.at.is_finite, run.has("converged").flatten()
    value = run.at.value.where(can_start, math.nan).flatten().to(batch.cost_dtype)
    return BatchResult(
        converged=converged,
        value=value if implicit is None else implicit.with_graph(value),
        gradient_norm=run.at.gradient_norm.where(is_known, math.nan).flatten().to(batch.cost_dtype),
        iterations=run.iterations.flatten().long(),
        evaluations=batch.evaluations,
        status=status,
        has_gradient=converged & (True if implicit is None else implicit.has_gradient),
        solution=solution,
    )
