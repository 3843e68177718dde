"""L-BFGS and its line search for a batch. The formulas are those of `lbfgs.py` and `line_search.py`.

One evaluation of the cost tries a step for each problem. A problem whose trial fails tries another length
next time, while the others take their next steps. So none waits for another's search.
"""

import torch
from torch import Tensor

from quotorch.optim._solve.batch import Iterates, dots
from quotorch.optim._solve.line_search import _DECREASE, _MOST_TRIALS

_FLATNESS = 0.9


class Memories:
    """The past steps S and changes of the gradient Y of the problems at `places`.

    They lie in a ring of rows, whose next `row` is free. The first direction has length one.
    """

    def __init__(self, at: Iterates, which: Tensor, memory: int) -> None:
        self.places = which.flatten().nonzero().flatten()
        count, rows = len(self.places), memory + 1
        self.steps, self.changes = at.x.new_zeros(2, count, rows, at.x.shape[1])
        self.inverse = at.x.new_zeros(count, rows, rows)  # R⁻¹, in the order of the rows
        self.curvatures, self.is_used = at.x.new_zeros(2, count, rows)  # D, and 1 for each pair that counts
        self.scale = self._own(at.gradient_norm).reciprocal()  # γ
        self.row = torch.zeros_like(self.scale, dtype=torch.long)

    def keep(self, which: Tensor) -> None:
        """Drop all other problems, so that the last few to finish take little time."""
        kept = self._own(which).flatten().nonzero().flatten()
        for name, tensor in vars(self).items():
            setattr(self, name, tensor[kept])

    def direction(self, at: Iterates) -> Tensor:
        """The quasi-Newton direction −Hg."""
        gradient = self._own(at.differential)
        a = self._solved(self.inverse, _times(self.steps, gradient))
        r = self._preconditioned(at, self.scale * (gradient - _times(self.changes.mT, a)))
        weights = self._solved(self.inverse.mT, self.curvatures * a - _times(self.changes, r))
        return at.tangent_(self._among(at.x, -(r + _times(self.steps.mT, weights)).nan_to_num_(0, 0, 0)))

    def remember(self, at: Iterates, step: Tensor, change: Tensor, which: Tensor) -> None:
        step, change = self._own(step), self._own(change)
        curvature = dots(step, change)
        scale = curvature / dots(change, self._preconditioned(at, change))
        which = self._own(which) & (curvature > 0) & (scale > 0) & scale.isfinite()
        column = -self._solved(self.inverse, _times(self.steps, change))
        self._write(self.steps, step.where(which, 0))
        self._write(self.changes, change.where(which, 0))
        self._write(self.inverse, torch.zeros_like(column))  # the newest pair has only its column in R⁻¹
        self._write(self.inverse.mT, (column.scatter_(1, self.row, 1.0) / curvature).where(which, 0))
        self.curvatures.scatter_(1, self.row, curvature.where(which, 0))
        self.is_used.scatter_(1, self.row, 1.0)
        self.scale, self.row = scale.where(which, self.scale), (self.row + which) % column.shape[1]
        self.is_used.scatter_(1, self.row, 0.0)

    def forget(self, which: Tensor) -> Tensor:
        """Forget the pairs of these problems, and return which of them had any."""
        had_pairs = self._among(which, self.is_used.any(1, keepdim=True))
        self.is_used.masked_fill_(self._own(which), 0)
        return which & had_pairs

    def _own(self, of_all: Tensor) -> Tensor:
        return of_all.index_select(0, self.places)

    def _among(self, like: Tensor, own: Tensor) -> Tensor:
        return torch.zeros_like(like).index_copy_(0, self.places, own)

    def _preconditioned(self, at: Iterates, own: Tensor) -> Tensor:
        return self._own(at.precondition(self._among(at.x, own))) if at.problem.has_metric else own

    def _solved(self, inverse: Tensor, vectors: Tensor) -> Tensor:
        """R is triangular, so the inverse of its part for the latest pairs is that part of its inverse."""
        return _times(inverse, vectors * self.is_used) * self.is_used

    def _write(self, matrices: Tensor, vectors: Tensor) -> None:
        matrices.scatter_(1, self.row.expand_as(vectors).unsqueeze(1), vectors.unsqueeze(1))


class Searches:
    """Each problem's line search. It lengthens a step until the slope flattens, or shortens it to a fall."""

    def __init__(self, value: Tensor) -> None:
        self.length, self.trials = torch.ones_like(value), torch.zeros_like(value)
        self.was_too_long = torch.zeros_like(value, dtype=torch.bool)

    def judge(self, start: Iterates, end: Iterates, step: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Which steps are good, and which searches have failed. The others get a new `length`."""
        first, last, rise = start.slope(step), end.slope(step), end.value - start.value
        is_lost = dots(step, step) < start.problem.eps * dots(step.abs(), start.extent.abs())  # in rounding
        is_over = (self.trials >= _MOST_TRIALS) | (self.was_too_long & is_lost)
        is_last = self.was_too_long | is_over
        fell, is_level = end.is_finite & (rise < _DECREASE * first), end.is_finite & (rise <= noise)
        is_steep = last < _FLATNESS * first
        is_good = (first < 0) & ~is_steep & (fell | (is_level & (last <= -_FLATNESS * first)))
        is_good |= (first < 0) & fell & is_last
        is_short = is_steep & (fell | (is_level & (rise >= -noise)))  # a far smaller fall is too long a step
        has_failed = ~is_good & (~(first < 0) | (is_short & is_last) | is_over)

        secant = (first / (first - last)).where(last > first, torch.inf)  # where the slope would reach zero
        shorter = _cubic_minimum(first, last, rise).where(
            rise.abs() > 10 * noise, secant.where(last > 0, 0.5)
        )
        shorter = shorter.where(end.is_finite, 0.25).nan_to_num(0).clamp(0.05, 0.95)
        self.length = self.length * secant.clamp(1.1, 10).where(is_short, shorter)
        self.was_too_long, self.trials = self.was_too_long | ~is_short, self.trials + 1
        self._restart(is_good | has_failed)
        return is_good, has_failed

    def _restart(self, which: Tensor) -> None:
        self.length, self.trials = self.length.masked_fill(which, 1), self.trials.masked_fill(which, 0)
        self.was_too_long = self.was_too_long & ~which


def _cubic_minimum(first: Tensor, last: Tensor, rise: Tensor) -> Tensor:
    """Of the cubic on [0, 1] that has these slopes at its ends, and this rise between them."""
    mean = first + last - 3 * rise
    root = (mean * mean - first * last).clamp_min(0).sqrt()
    return 1 - (last + root - mean) / (last - first + 2 * root)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return torch.bmm(vectors.unsqueeze(1), matrices.mT).squeeze(1)
