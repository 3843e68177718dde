"""Taylor tests: if a model is right up to order k, its error falls as tᵏ⁺¹ until rounding takes over."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_PER_DECADE = 4
_MOST_DECADES = 12
# Errors this many times above the rounding noise have a slope that the noise cannot bend.
_CLEAR = 20


@dataclass(frozen=True)
class Curve:
    """The errors at falling step lengths. `slope` is None if they never rise above rounding."""

    steps: tuple[float, ...]
    errors: tuple[float, ...]
    fitted: slice
    slope: float | None
    expected: int


def rounding_noise(error: Callable[[float], float], last_digit: float) -> float:
    """Estimate the rounding noise, as the error at steps that change only the point's last digits."""
    return max(error(last_digit * factor) for factor in (1, 2, 4))


def taylor_curve(error: Callable[[float], float], *, expected: int, noise: float, slack: float) -> Curve:
    """Measure the error at ever shorter steps t, and fit its slope on log scales.

    The fit uses the last decade of steps above the noise, where the error's term of lowest order dominates.
    Errors under slack·t count as noise too, because the first derivative is then right within tolerance.
    """
    steps: list[float] = []
    errors: list[float] = []
    end = 0
    while len(steps) < min(end + 2 * _PER_DECADE, _MOST_DECADES * _PER_DECADE):
        steps.append(10 ** (-len(steps) / _PER_DECADE))
        errors.append(error(steps[-1]))
        if not errors[-1] <= max(_CLEAR * noise, slack * steps[-1]):
            end = len(steps)
    fitted = slice(max(end - _PER_DECADE - 1, 0), end)
    slope = None
    if not all(map(math.isfinite, errors[fitted])):
        slope = math.nan
    elif end >= 2:
        floored = np.maximum(errors[fitted], max(noise, math.ulp(0)))
        slope = float(np.polyfit(np.log(steps[fitted]), np.log(floored), 1)[0])
    return Curve(tuple(steps), tuple(errors), fitted, slope, expected)
