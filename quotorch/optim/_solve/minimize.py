"""`minimize`: its options, and its result."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_choice, check_count, check_positive
from quotorch._util.progress import Bar
from quotorch.optim._solve.conjugate_gradients import ConjugateGradients
from quotorch.optim._solve.constraints import Constraints
from quotorch.optim._solve.implicit import Implicit
from quotorch.optim._solve.lbfgs import LBFGS
from quotorch.optim._solve.preconditioner import Preconditioner
from quotorch.optim._solve.problem import Problem
from quotorch.optim._solve.result import Iteration, Result
from quotorch.optim._solve.run import Run, Solver
from quotorch.optim._solve.stopping import reason_for
from quotorch.optim._solve.trust_region import TrustRegion
from quotorch.optim._solve.variables import Parameters, variables_of


def minimize(
    cost: Callable[[], Tensor],
    params: Parameters,
    *,
    method: str = "lbfgs",
    preconditioner: Callable[..., Any] | None = None,
    equalities: Callable[[], Any] | None = None,
    inequalities: Callable[[], Any] | None = None,
    tolerance: float | None = None,
    max_iterations: int | None = None,
    memory: int = 20,
    callback: Callable[[Iteration], bool | None] | None = None,
    progress: bool = False,
    differentiable: bool = False,
) -> Result:
    """Move parameters in place to a local minimum of a cost, each on its own manifold.

    If the cost raises an exception, or Ctrl-C is pressed, the parameters are left at the best point so far,
    and the exception is raised again. To have a step shortened instead, return NaN or infinity. `.grad` is
    neither read nor changed.

    A ValueError refuses a cost that is no real scalar, is not finite at the start, does not depend on one of
    the parameters, or depends on the basis of a `Grassmann` point. Sharded parameters are refused too.

    `geoopt.Stiefel()` is solved in the Euclidean metric, as its canonical retraction is faulty,
    `geoopt.Scaled` as the manifold that it wraps, and `geoopt.SymmetricPositiveDefinite` as
    `PositiveDefinite`. `geoopt.BirkhoffPolytope` is refused: use constraints. On `Quotient` and `FixedRank`,
    `gradient_norm` is in the damped metric, so it also vanishes at a solution of lower rank. There singular
    values are held just above rounding, and under the default stop a start that is far too large for the
    data is first scaled down.

    Args:
        cost: A function of no arguments that computes a real scalar tensor from the parameters. It must give
            the same value at the same point, and must not call `backward`.
        params: A tensor, or any mix of manifold and plain parameters, such as `model.parameters()`. Those
            that require no gradient stay as they are. One that is off its manifold starts from the nearest
            point on it.
        method: `"lbfgs"`, `"cg"` (conjugate gradients) or `"trust-region"`, which uses second derivatives.
        preconditioner: A function that is given a vector for each parameter that is trained, and returns as
            many: about the inverse Hessian's product with them. It takes the place of the metric, between
            two projections, and is refused once a product shows that it is not symmetric positive definite.
        equalities: A function of no arguments that returns a tensor, or a list of them, to be made zero.
        inequalities: The same, for what must be at most zero.
        tolerance: The norm of the Riemannian gradient, and the violation of a constraint, at which the
            problem counts as solved. By default it is solved once the parameters have come to rest, in any
            units, and each constraint holds to 1e-8 of its change over a step of a third of their size, or
            to 100ε.
        max_iterations: The most steps to take. The default is 1,000, or 10,000 with constraints. Another
            call goes on from there, though with new multipliers.
        memory: How many past steps L-BFGS keeps. Each takes twice the parameters' memory.
        callback: A function that is called after each step with that step's entry of the history, while the
            parameters hold that step's point. It returns True to stop. Anything that it writes into the
            parameters is undone.
        progress: Show a progress bar on stderr.
        differentiable: Put the solved parameters in the result's `solution`, as tensors whose gradients reach
            whatever the cost was computed from. There is one for each parameter that is trained. The
            backward pass raises a RuntimeError if the solve did not converge, the Hessian is singular or
            disagrees with differences of gradients, its own solve fails, or the loss depends on a quotient's
            representative. There are only first derivatives. Refused at once are constraints, a manifold
            whose own tensors need a gradient, a quotient within a `geoopt.ProductManifold`, a parameter that
            is a view, and an `autograd.Function` between a parameter and the cost.

    Returns:
        A result with `converged`, the cost's `value`, the `gradient_norm`, and the counts of `iterations` and
            `evaluations`. Its `status` tells programs why it stopped, and its `reason` tells people. Its
            `history` has an entry for the start and for each step, with `iteration`, `value`,
            `gradient_norm`, `evaluations` and `seconds`. `curvature` is the lowest that was seen at the end,
            in the metric or that of the preconditioner: an estimate from above of the Hessian's lowest
            eigenvalue. With constraints, it has their `violation` and `multipliers`, its values are without
            the penalty, and `gradient_norm` is the Lagrangian's.
    """
    if not callable(cost):
        raise TypeError(f"cost is a {type(cost).__name__}: give a function, such as `lambda: loss(x)`")
    kinds = {"equalities": equalities, "inequalities": inequalities}
    for name, function in (kinds | {"preconditioner": preconditioner, "callback": callback}).items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} is a {type(function).__name__}: give a function")
    functions = {name: function for name, function in kinds.items() if function is not None}
    if differentiable and functions:
        raise ValueError(
            f"differentiable=True cannot follow {' or '.join(functions)}: use a manifold, or a smooth penalty"
        )
    most = (10_000 if functions else 1000) if max_iterations is None else max_iterations
    check_choice("method", method, ("lbfgs", "cg", "trust-region"))
    check_positive("tolerance", 0 if tolerance is None else tolerance, or_zero=True)
    check_count("max_iterations", most, least=0)
    check_count("memory", memory)
    problem = Problem(
        cost, variables_of(params, ambient=preconditioner is not None), second_order=method == "trust-region"
    )
    solvers: dict[str, Callable[[], Solver]] = {
        "lbfgs": lambda: LBFGS(problem.space, min(memory, most + 1)),
        "cg": ConjugateGradients,
        "trust-region": lambda: TrustRegion(tolerance or 0.0),
    }
    constraints = Constraints(problem, functions) if functions else None
    implicit = Implicit(problem, tolerance) if differentiable else None
    with _solving(problem), Bar(total=most, desc=method) if progress else contextlib.nullcontext() as bar:
        report = partial(_report, bar, callback) if progress or callback else None
        run, points = (
            Run(problem, solvers[method], tolerance, most, report),
            [one.start() for one in problem.variables],
        )
        if implicit is not None:
            implicit.begin(points)
        if preconditioner is not None:
            problem.write(points)
            problem.preconditioner = checked = Preconditioner(preconditioner, problem.space)
            checked.check_symmetry()
        status = run.descend(points) if constraints is None else constraints.solve(run, points)
        solution = None if implicit is None else implicit.solution(run.at.points, (status,))
        problem.write(run.at.points)
    violation = 0.0 if constraints is None else constraints.violation
    return Result(
        converged=status == "converged",
        value=run.at.cost,
        gradient_norm=run.at.gradient_norm,
        iterations=len(run.history) - 1,
        evaluations=problem.evaluations,
        status=status,
        reason=reason_for(status, run.at, tolerance, violation),
        history=tuple(run.history),
        violation=violation,
        curvature=run.curvature,
        multipliers={} if constraints is None else constraints.named_multipliers(),
        solution=solution,
    )


def _report(bar: Bar | None, callback: Callable[[Iteration], bool | None] | None, run: Run) -> bool:
    """Show the last step, and return whether the callback asks to stop."""
    step = run.history[-1]
    if bar is not None:
        bar.set_postfix(cost=f"{step.value:.8g}", gradient=f"{step.gradient_norm:.1e}", refresh=False)
        bar.update()
    if callback is None:
        return False
    run.problem.write(run.at.points)
    stops = asks_to_stop(callback, step)
    run.problem.forget_parameters()
    return stops


def asks_to_stop(callback: Callable[[Any], object] | None, progress: object) -> bool:
    """Only True itself does, because a callback like `lambda step: file.write(...)` returns a count."""
    with torch.enable_grad():
        answer = callback is not None and callback(progress)
    return (answer.item() if isinstance(answer, Tensor | np.generic) and answer.ndim == 0 else answer) is True


@contextlib.contextmanager
def _solving(problem: Problem) -> Iterator[None]:
    """Turn off autograd and autocast for the solver alone. After an exception, go back to the best point."""
    device = problem.space.device
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        problem.note_precision(dtype)
        # Autocast's cache would go on using the weights of the first call.
        torch.clear_autocast_cache()
        problem.cost = torch.autocast(device.type, dtype, cache_enabled=False)(problem.cost)
    with torch.inference_mode(False), torch.no_grad(), no_autocast(device):
        given = [one.as_point(one.parameter.detach().clone()) for one in problem.variables]
        try:
            yield
        except BaseException:
            problem.write(problem.best_points or given)
            raise
