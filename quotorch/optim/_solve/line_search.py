"""Finds a step that meets Wolfe's conditions, by bracketing and interpolation (Nocedal and Wright, 2006).

Near a minimum, rounding hides the fall of the cost long before it hides the slope. So there a step is judged
by the slopes alone, and may raise the cost by its rounding error (Hager and Zhang, 2005).
"""

import math
from typing import NamedTuple

from torch import Tensor

from quotorch.optim._solve.problem import Iterate

_DECREASE = 1e-4  # a step must achieve this share of the fall that the first slope predicts
_MOST_TRIALS = 40
# Refining stops early: far from the start, a retraction's curve no longer runs along the direction, so slopes
# mislead.
_MOST_REFINEMENTS = 6


class _Trial(NamedTuple):
    length: float
    value: float
    slope: float


class Step(NamedTuple):
    end: Iterate
    direction: Tensor
    length: float
    first_slope: float
    last_slope: float


def search(
    start: Iterate, direction: Tensor, length: float, *, flatness: float, slope: float | None = None
) -> Step | None:
    """Find a step along a direction, or return None if no step lowers the cost.

    Args:
        start: Where the step starts.
        direction: A tangent vector along which the cost falls.
        length: The first length to try.
        flatness: The share of the first slope that may be left, of either sign, at the step's end.
        slope: The first slope, if it is known.
    """
    first = low = _Trial(0.0, start.value, start.slope(direction) if slope is None else slope)
    if not -math.inf < first.slope < 0:
        return None
    high: _Trial | None = None
    best: Step | None = None
    refinements = 0
    for _ in range(_MOST_TRIALS):
        end = start.step(direction, length)
        slope = math.nan if end is None else end.slope(direction)
        if end is None or not math.isfinite(slope):
            start.problem.last_non_finite = start.problem.evaluations
            high = _Trial(length, math.inf, math.nan)
        else:
            trial = _Trial(length, end.value, slope)
            fell = end.value < min(first.value + _DECREASE * length * first.slope, low.value)
            level = fell or end.value <= min(first.value, low.value) + start.noise
            if level and abs(slope) <= flatness * -first.slope:
                return Step(end, direction, length, first.slope, slope)
            flatter = level and abs(slope) <= 0.9 * -first.slope  # rounding may allow no better
            if (fell or flatter) and (best is None or end.value < best.end.value):
                best = Step(end, direction, length, first.slope, slope)
            if level and slope < 0:
                low = trial
            else:
                high = trial
        if high is None:
            length = _beyond(first, low)
            continue
        refinements += best is not None
        if refinements > _MOST_REFINEMENTS or high.length - low.length < 1e-3 * high.length:
            break
        length = _between(low, high, start.noise)
    return best


def _beyond(first: _Trial, low: _Trial) -> float:
    """A longer step to try, within bounds: where the slope would reach zero at its present rate."""
    rise = low.slope - first.slope
    factor = -first.slope / rise if rise > 0 else math.inf
    return low.length * min(max(factor, 1.1), 10.0)


def _between(low: _Trial, high: _Trial, noise: float) -> float:
    """A length to try between two ends: the minimum of the cubic through their values and slopes.

    If the values differ only by rounding, it is the minimum of the parabola with their slopes.
    """
    width, rise = high.length - low.length, high.value - low.value
    share = 0.25  # used if the cost at the far end is not finite
    if math.isfinite(rise) and abs(rise) <= 10 * noise:
        share = low.slope / (low.slope - high.slope) if high.slope > 0 else 0.5
    elif math.isfinite(rise):
        mean = low.slope + high.slope - 3 * rise / width
        root = math.sqrt(max(mean * mean - low.slope * high.slope, 0.0))
        divisor = high.slope - low.slope + 2 * root
        share = 1 - (high.slope + root - mean) / divisor if 0 < divisor < math.inf else 0.0
    return low.length + width * min(max(share, 0.05), 0.95)
