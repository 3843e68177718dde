"""`minimize`: its options, and the loop that every solver shares."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_choice, check_count, check_positive
from quotorch._util.progress import Bar
from quotorch.optim._solve.conjugate_gradients import ConjugateGradients
from quotorch.optim._solve.lbfgs import LBFGS
from quotorch.optim._solve.problem import Iterate, Problem
from quotorch.optim._solve.result import Iteration, Result
from quotorch.optim._solve.start import first_iterate
from quotorch.optim._solve.stopping import Progress, diagnose, reason_for
from quotorch.optim._solve.trust_region import TrustRegion
from quotorch.optim._solve.variables import Parameters, variables_of


class Solver(Protocol):
    patience: int  # how many steps it may take without clear progress

    def step(self, at: Iterate) -> Iterate | None:
        """The next iterate, or None if it finds no better one."""


def minimize(
    cost: Callable[[], Tensor],
    params: Parameters,
    *,
    method: str = "lbfgs",
    tolerance: float = 1e-6,
    max_iterations: int = 1000,
    memory: int = 10,
    callback: Callable[[Iteration], bool | None] | None = None,
    progress: bool = False,
) -> Result:
    """Move parameters in place to a local minimum of a cost, each on its own manifold.

    If the cost raises an exception, or Ctrl-C is pressed, the parameters are left at the best point so far,
    and the exception is raised again. `.grad` is neither read nor changed.

    Args:
        cost: A function of no arguments that computes a real scalar tensor from the parameters. It must give
            the same value at the same point, and must not call `backward`.
        params: A tensor, or any mix of manifold and plain parameters, such as `model.parameters()`. Those
            that require no gradient stay as they are. One that is off its manifold starts from the nearest
            point on it.
        method: `"lbfgs"`, `"cg"` (conjugate gradients) or `"trust-region"`, which uses second derivatives.
        tolerance: The norm of the Riemannian gradient at which the problem counts as solved.
        max_iterations: The most steps to take.
        memory: How many past steps L-BFGS keeps. Each takes twice the parameters' memory.
        callback: A function that is called after each step with that step's entry of the history, while the
            parameters hold that step's point. It returns True to stop. Anything that it writes into the
            parameters is undone.
        progress: Show a progress bar on stderr.

    Returns:
        A result with `converged`, the cost's `value`, the `gradient_norm`, and the counts of `iterations` and
            `evaluations`. Its `status` tells programs why it stopped, and its `reason` tells people. Its
            `history` has an entry for the start and for each step.
    """
    if not callable(cost):
        raise TypeError(f"cost is a {type(cost).__name__}: give a function, such as `lambda: loss(x)`")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback is a {type(callback).__name__}: give a function of one argument")
    check_choice("method", method, ("lbfgs", "cg", "trust-region"))
    check_positive("tolerance", tolerance, or_zero=True)
    check_count("max_iterations", max_iterations, least=0)
    check_count("memory", memory)
    problem = Problem(cost, variables_of(params), second_order=method == "trust-region")
    solvers: dict[str, Callable[[], Solver]] = {
        "lbfgs": lambda: LBFGS(problem.space, min(memory, max_iterations + 1)),
        "cg": ConjugateGradients,
        "trust-region": lambda: TrustRegion(tolerance),
    }
    with _solving(problem), Bar(total=max_iterations, desc=method, disable=not progress) as bar:
        run = _Run(problem, solvers[method])
        status = None
        while status is None and run.at.gradient_norm > tolerance:
            status = run.advance() if len(run.history) <= max_iterations else "iterations"
            if status is None and progress:
                bar.set_postfix(
                    cost=f"{run.at.value:.8g}", gradient=f"{run.at.gradient_norm:.1e}", refresh=False
                )
                bar.update()
            if status is None and callback is not None and run.report_to(callback):
                status = "callback"
        problem.write(run.at.points)
    return run.result("converged" if run.at.gradient_norm <= tolerance else status or "stalled", tolerance)


class _Run:
    """One run of a solver: its current iterate, and the history that led there."""

    def __init__(self, problem: Problem, new_solver: Callable[[], Solver]) -> None:
        self.problem, self.new_solver = problem, new_solver
        self.started = time.perf_counter()
        self.history: list[Iteration] = []
        start = first_iterate(problem)
        self.flattest = start  # the iterate with the shortest gradient, of those as low as the latest
        self._arrive(start)
        self.solver, self.progress = new_solver(), Progress(start)
        self.first_noise = start.rounding
        scale = max(abs(start.value), start.gradient_norm, 1.0)
        self.unbounded_below = -scale / torch.finfo(problem.space.dtype).eps ** 2

    def advance(self) -> str | None:
        """Take one step, or give the status that says why there is none."""
        at, problem = self.at, self.problem
        if at.value < self.unbounded_below:
            return "unbounded"
        end = None if self.progress.is_exhausted(at, self.solver.patience) else self.solver.step(at)
        if end is None and self.first_noise > 10 * at.noise:
            # Try again with more allowance for rounding. A cost near zero may be a difference of large terms,
            # and so have as large an error as it had at the start.
            problem.least_noise = self.first_noise
            self.solver, self.progress = self.new_solver(), Progress(at)
            end = self.solver.step(at)
        if end is None:
            recent = self.history[max(len(self.history) - 2, 0)].evaluations
            if self.flattest is not at:  # past convergence, steps follow rounding errors and may lead away
                self._arrive(self.flattest)
            return diagnose(self.at, met_non_finite=problem.last_non_finite > recent)
        self._arrive(end)
        return None

    def report_to(self, callback: Callable[[Iteration], bool | None]) -> bool:
        self.problem.write(self.at.points)
        with torch.enable_grad():
            answer: object = callback(self.history[-1])
        self.problem.forget_parameters()
        # Only True itself stops the run, because a callback like `lambda step: file.write(...)` returns a
        # count.
        answer = answer.item() if isinstance(answer, Tensor | np.generic) and answer.ndim == 0 else answer
        return answer is True

    def result(self, status: str, tolerance: float) -> Result:
        return Result(
            converged=status == "converged",
            value=self.at.value,
            gradient_norm=self.at.gradient_norm,
            iterations=len(self.history) - 1,
            evaluations=self.problem.evaluations,
            status=status,
            reason=reason_for(status, self.at, tolerance),
            history=tuple(self.history),
        )

    def _arrive(self, at: Iterate) -> None:
        self.at, seconds = at, time.perf_counter() - self.started
        if at.gradient_norm < self.flattest.gradient_norm or at.value < self.flattest.value - at.noise:
            self.flattest = at
        self.history.append(
            Iteration(len(self.history), at.value, at.gradient_norm, self.problem.evaluations, seconds)
        )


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
