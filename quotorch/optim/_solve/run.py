"""The loop that every solver shares: step until the point is a minimum, or say why it can't be."""

import time
from collections.abc import Callable
from itertools import compress
from typing import Protocol

import torch
from torch import Tensor

from quotorch.optim._solve.line_search import search
from quotorch.optim._solve.problem import Iterate, Problem
from quotorch.optim._solve.result import Iteration
from quotorch.optim._solve.scalars import norm
from quotorch.optim._solve.second_order import lower_neighbour, lowest_curvature, newton_step, size_along
from quotorch.optim._solve.start import first_iterate, refuse_dependence_on_a_basis, scaled_down
from quotorch.optim._solve.stopping import Movement, Progress, diagnose

AT_REST = 1e-7  # τ, the share of its size by which a parameter may still move
_FAR = 1e-4  # a Newton step of this share of the point's size shows that it is not at a minimum
_MOST_PRODUCTS = 120  # of the Hessian, in one search for negative curvature


class Solver(Protocol):
    patience: int  # how many steps it may take without clear progress

    def step(self, at: Iterate) -> Iterate | None:
        """The next iterate, or None if it finds no better one."""


class Run:
    """One call of `minimize`: its current iterate, and the history that led there.

    `report` is told each step's entry of the history, and returns whether to stop.
    """

    at: Iterate

    def __init__(
        self,
        problem: Problem,
        new_solver: Callable[[], Solver],
        tolerance: float | None,
        max_iterations: int,
        report: Callable[["Run"], bool] | None,
    ) -> None:
        self.problem, self.new_solver, self.tolerance = problem, new_solver, tolerance
        self.max_iterations, self.report = max_iterations, report
        self.started = time.perf_counter()
        self.history: list[Iteration] = []
        self.curvature: float | None = None

    def descend(self, points: list[Tensor], at_rest: float = AT_REST) -> str:
        """Go from these points to a minimum, and return the status."""
        start = self.flattest = self.at = first_iterate(self.problem, points)
        self.problem.least_noise, self.first_noise = 0.0, start.rounding
        if not self.history:
            self._arrive(start)
        self._restart()
        self.first_evaluation, self.is_symmetric = (
            self.problem.evaluations,
            any(map(_has_equal_entries, points)),
        )
        self.movement = Movement(start, max(at_rest, 30 * min(self.problem.eps, 2**-23)))
        scale = max(abs(start.value), start.gradient_norm, 1.0)
        unbounded_below, is_at_rest = -scale / torch.finfo(self.problem.space.dtype).eps ** 2, False
        while True:
            if self.at.value < unbounded_below:
                return "unbounded"
            is_flat = self.at.gradient_norm <= (self.tolerance or 0.0)
            if not (is_flat or is_at_rest) and len(self.history) > self.max_iterations:
                return "iterations"
            end = self._conclude(is_flat=is_flat, is_stuck=False) if is_flat or is_at_rest else self._step()
            if isinstance(end, str):
                return end
            is_at_rest = False
            if end is not None:
                if len(self.history) > self.max_iterations:
                    return "iterations"
                self._arrive(end)
                is_at_rest = self.movement.has_ended(end) if self.tolerance is None else False
                if self.report is not None and self.report(self):
                    return "callback"

    def _step(self) -> Iterate | str | None:
        at = self.at
        if len(self.history) == 1 and self.tolerance is None and (smaller := scaled_down(at)) is not None:
            self.first_noise = smaller.rounding
            return self._restart(smaller)
        end = None if self.progress.is_exhausted(at, self.solver.patience) else self.solver.step(at)
        if end is None and self.first_noise > 10 * at.noise:
            # Try again with more allowance for rounding. A cost near zero may be a difference of large terms,
            # and so have as large an error as it had at the start.
            self.problem.least_noise = self.first_noise
            self._restart()
            end = self.solver.step(at)
        if end is not None:
            return end
        if self.flattest is not at:  # past convergence, steps follow rounding errors and may lead away
            self._arrive(self.flattest)
        return self._conclude(is_flat=False, is_stuck=True) if self.tolerance is None else self._diagnose()

    def _conclude(self, *, is_flat: bool, is_stuck: bool) -> Iterate | str | None:
        """At a stop: a status, or a lower point to go on from, or None if the solver should just go on."""
        at, share, spent = self.at, self.movement.share, self.problem.evaluations - self.first_evaluation
        # A random start hardly ever ends at a saddle. One that is symmetric may, and one that hardly moves
        # may be one.
        has_not_moved = self.movement.since <= 3 and len(self.history) < 8
        products = (
            _MOST_PRODUCTS
            if has_not_moved
            else max(8, spent // 2)
            if self.is_symmetric
            else max(2, spent // 7)
        )
        self.curvature, lower = lowest_curvature(at, min(products, _MOST_PRODUCTS))
        if lower is None and (self.is_symmetric or has_not_moved):
            refuse_dependence_on_a_basis(at)
            lower = lower_neighbour(at)
        if lower is not None:
            return self._restart(lower)
        sizes = compress(self.movement.largest, (chart.has_units for chart in at.charts))
        far, least = max(_FAR, 30 * share), share * max(sizes, default=0.0)
        is_rounding = is_stuck or self.problem.eps > AT_REST
        if is_flat or (
            not is_rounding
            and 10 * norm(at.ascent) < self.curvature * far * max(size_along(at, at.ascent), least)
        ):
            return "converged"
        newton = newton_step(at, 25 if is_rounding else max(3, spent // 10))
        if newton is None or norm(newton[0]) <= far * max(size_along(at, newton[0]), least):
            return "converged"
        found = search(at, newton[0], 1.0, flatness=0.9)
        is_lower = found is not None and at.value - found.end.value > newton[1] / 10
        if is_rounding and not is_lower and norm(newton[0]) <= far * max(at.size, least):
            return "converged"  # entries at zero, which rounding in the others holds where they are
        self.curvature = None
        self.movement.restart(at)
        if found is not None and is_lower:
            return self._restart(found.end)
        return self._diagnose() if is_stuck else None

    def _diagnose(self) -> str:
        recent = self.history[max(len(self.history) - 3, 0)].evaluations
        return diagnose(self.at, met_non_finite=self.problem.last_non_finite > recent)

    def _restart(self, at: Iterate | None = None) -> Iterate | None:
        (at or self.at).measure_gradient()
        self.solver, self.progress = self.new_solver(), Progress(at or self.at)
        return at

    def _arrive(self, at: Iterate) -> None:
        self.at, flattest = at, self.flattest  # that has the shortest gradient, of those as low as the latest
        fall = flattest.value - at.value  # a clear one spares the estimate of rounding
        if at.measure_gradient() < flattest.gradient_norm or fall > self.first_noise or fall > flattest.noise:
            self.flattest = at
        figures = at.cost, at.gradient_norm, self.problem.evaluations, time.perf_counter() - self.started
        self.history.append(Iteration(len(self.history), *figures))


def _has_equal_entries(x: Tensor) -> bool:
    some = x.flatten()[:: max(1, x.numel() // 997)].abs()
    return len(some.unique()) < len(some) or not x.all()
