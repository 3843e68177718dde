"""The loop of `minimize_each`. Its rules are those of `run.py` and `stopping.py`, with masks for branches.

The problems descend until each has paused or ended. Those that paused are then tested together for being at
a minimum, and any that is not goes on.
"""

from functools import reduce
from itertools import compress

import torch
from torch import Tensor

from quotorch.optim._solve.batch import Iterates, norms
from quotorch.optim._solve.batch_lbfgs import Memories, Searches
from quotorch.optim._solve.batch_second_order import (
    arrive,
    leave_saddles,
    lower_along,
    newton_step,
    size_along,
)
from quotorch.optim._solve.batch_start import scaled_down
from quotorch.optim._solve.lbfgs import LBFGS
from quotorch.optim._solve.run import _FAR, AT_REST

_PAUSES = ("at rest", "stuck", "flat")
STATES = (
    "running",
    *_PAUSES,
    "converged",
    "iterations",
    "precision",
    "unbounded",
    "non-finite",
    "noisy",
    "stalled",
)


class Movements:
    """Tells which problems have come to rest, by the rule of `Movement`."""

    def __init__(self, start: Iterates) -> None:
        self.share = max(AT_REST, 30 * min(start.problem.eps, 2**-23))
        self.anchor, self.since = start.x, torch.zeros_like(start.value)
        self.largest = start.space.norms_by_variable(start.x)

    def have_ended(self, at: Iterates, steps: Tensor, restarts: Tensor) -> Tensor:
        sizes = at.space.norms_by_variable(at.x)
        self.largest = torch.maximum(self.largest, sizes)
        allowed = self.share * torch.maximum(sizes, self.share * self.largest)
        restarts = restarts | (at.space.norms_by_variable(at.x - self.anchor) > allowed).any(1, keepdim=True)
        self.anchor, self.since = at.x.where(restarts, self.anchor), steps.where(restarts, self.since)
        return steps - self.since >= (steps / 10).clamp_min(3)


class Progresses:
    """Tells which problems have long made no clear progress, by the rule of `Progress`."""

    def __init__(self, start: Iterates) -> None:
        self.value, self.gradient_norm, self.since = (
            start.value,
            start.gradient_norm,
            torch.zeros_like(start.value),
        )

    def are_exhausted(self, at: Iterates, steps: Tensor, restarts: Tensor) -> Tensor:
        is_flatter = restarts | (at.gradient_norm < 0.9 * self.gradient_norm)
        is_better = is_flatter | (at.value < self.value - at.rounding)
        self.gradient_norm = at.gradient_norm.where(is_flatter, self.gradient_norm)
        self.value = torch.minimum(self.value, at.value).where(is_better, self.value)
        self.since = steps.where(is_better, self.since)
        return steps - self.since >= (steps / 5).clamp_min(LBFGS.patience)


class BatchRun:
    def __init__(self, start: Iterates, tolerance: float | None, max_iterations: int, memory: int) -> None:
        self.at, self.tolerance, self.max_iterations = start, tolerance, max_iterations
        self.state = torch.zeros_like(start.value, dtype=torch.long)  # a place in STATES
        self.iterations, self.least_noise = torch.zeros_like(start.value), torch.zeros_like(start.value)
        self.last_non_finite = torch.full_like(start.value, -torch.inf)  # the iteration of such a trial
        self.memory = memory
        scale = torch.maximum(start.value.abs(), start.gradient_norm).clamp_min(1)
        self.unbounded_below = -scale / min(start.problem.eps, 2**-23) ** 2
        self.movements = Movements(start)
        self.set(~start.is_finite, "non-finite")

    def has(self, *states: str) -> Tensor:
        return reduce(torch.logical_or, (self.state == STATES.index(state) for state in states))

    def set(self, which: Tensor, state: str) -> None:
        self.state = self.state.masked_fill(which, STATES.index(state))

    @property
    def noise(self) -> Tensor:
        return torch.maximum(self.at.rounding, self.least_noise)

    def descend(self) -> None:
        """Bring every problem to its final state."""
        if self.tolerance is None and self.max_iterations:
            self._move(*arrive(self.at, scaled_down(self.at, self.has("running"))))
        self.first_noise, self.progresses = self.at.rounding, Progresses(self.at)
        self._restart(self.has("running"))
        while self.has("running", *_PAUSES).any():
            self.memories = Memories(self.at, self.has("running"), self.memory)
            self.searches = Searches(self.at.value)
            while running := self.has("running").sum().item():
                if 2 * running <= len(self.memories.places):
                    self.memories.keep(self.has("running"))
                self._try_steps()
            self._conclude()

    def _try_steps(self) -> None:
        start, length, is_running = self.at, self.searches.length, self.has("running")
        step = self.memories.direction(start) * length
        end = start.step(step, is_running)
        is_good, has_failed = (is_running & one for one in self.searches.judge(start, end, step, self.noise))
        self.last_non_finite = self.iterations.where(is_running & ~end.is_finite, self.last_non_finite)
        self._move(start.replaced(is_good, end), is_good)
        # Past steps mislead once a step was far longer than they said, or shorter and still steep.
        is_surprise = (length > 15) | ((length < 1) & (end.slope(step) < start.slope(step) / 2))
        had_pairs = self.memories.forget(has_failed | (is_good & is_surprise))
        self.memories.remember(self.at, step, end.differential - start.differential, is_good)
        # If the steepest descent fails too, allow for more rounding. A cost near zero may be a difference of
        # large terms, and so have as large an error as it had at the start.
        is_stuck = has_failed & ~had_pairs
        is_retried = is_stuck & (self.first_noise > 10 * self.noise)
        self.least_noise = self.first_noise.where(is_retried, self.least_noise)
        self.set(is_stuck & ~is_retried, "stuck")
        self._look_for_stops(is_good, restarts=is_retried)

    def _move(self, at: Iterates, has_moved: Tensor) -> None:
        self.at, self.iterations, at.problem.best_points = at, self.iterations + has_moved, at.points

    def _restart(self, which: Tensor) -> None:
        self.set(which, "running")
        self._look_for_stops(which, restarts=which)

    def _look_for_stops(self, which: Tensor, *, restarts: Tensor) -> None:
        """A later rule overrides an earlier one."""
        at = self.at
        self.set(which & self.progresses.are_exhausted(at, self.iterations, restarts), "stuck")
        self.set(which & (self.iterations >= self.max_iterations), "iterations")
        if self.tolerance is None:
            self.set(which & self.movements.have_ended(at, self.iterations, restarts), "at rest")
        self.set(which & (at.gradient_norm <= (self.tolerance or 0.0)), "flat")
        self.set(which & (at.value < self.unbounded_below), "unbounded")

    def _conclude(self) -> None:
        """End each problem that has paused, or let it go on, from a lower point if one is found."""
        is_stationary, has_lower = self.has("flat"), torch.zeros_like(self.at.is_finite)
        may_be_saddle = is_stationary
        if self.tolerance is None:
            is_near, x = self._try_newton(self.has("at rest", "stuck"))
            is_stationary, has_lower = is_stationary | is_near, self._move_if_allowed(x)
            may_be_saddle = self.has(*_PAUSES) & ~has_lower
        has_lower |= self._move_if_allowed(leave_saddles(self.at, may_be_saddle, self.noise))
        goes_on = has_lower | (self.has("at rest") & ~is_stationary)
        self.set(is_stationary, "converged")
        self._restart(goes_on)
        self.set(goes_on & (self.iterations >= self.max_iterations) & ~self.has("unbounded"), "iterations")
        if self.has("stuck").any():
            self._diagnose(self.has("stuck"))

    def _move_if_allowed(self, x: Tensor) -> Tensor:
        """Go to the lower points `x`, within the limit on iterations. Return which problems have one."""
        has_lower, is_allowed = (x != self.at.x).any(1, keepdim=True), self.iterations < self.max_iterations
        at, has_moved = arrive(self.at, x.where(is_allowed, self.at.x))
        self._move(at, has_moved)
        return has_moved | (has_lower & ~is_allowed)

    def _try_newton(self, which: Tensor) -> tuple[Tensor, Tensor]:
        """Which problems Newton's step shows to be stationary, and where it leads the others."""
        at, share = self.at, self.movements.share
        sizes = compress(self.movements.largest.split(1, 1), (chart.has_units for chart in at.charts))
        far, least = max(_FAR, 30 * share), share * reduce(torch.maximum, sizes, torch.zeros_like(at.value))
        u, fall = newton_step(at, which, least)
        is_near = norms(u) <= far * torch.maximum(size_along(at, u), least)
        is_near |= fall <= 100 * at.problem.eps * at.value.abs()
        x = lower_along(at, u, fall, which & ~is_near, at.rounding, order=1)
        # Entries at zero, which rounding in the others holds where they are.
        is_near |= (x == at.x).all(1, keepdim=True) & (norms(u) <= far * torch.maximum(at.size, least))
        return which & is_near, x

    def _diagnose(self, which: Tensor) -> None:
        """Say why these problems cannot go on, as `diagnose` does."""
        at = self.at
        u = at.scaled(at.tangent_(-at.ascent), at.problem.eps ** (1 / 3))
        far, near = at.step(u, which), at.step(u / 8, which)
        more, less = (norms(one.differential - at.differential) for one in (far, near))
        is_smooth = (more > 4 * torch.maximum(norms(at.differential), less)) | (-at.slope(u) < at.rounding)
        self.set(which, "stalled")
        self.set(which & (self.last_non_finite >= self.iterations - 2), "non-finite")
        self.set(which & is_smooth, "precision")
        self.set(which & ~(far.is_finite & near.is_finite), "non-finite")
        self.set(which & (at.gradient_rounding > 0.25), "precision")
