"""From scores by seed to an interval, and from that to a verdict."""

import statistics
from dataclasses import dataclass

from scipy import stats

WORTHWHILE = 0.5  # points: a gain that is surely less than this, and not surely above zero, is no gain


@dataclass(frozen=True)
class Interval:
    """Student's 95 % interval of a mean."""

    mean: float
    half_width: float | None  # None for one value

    @classmethod
    def of(cls, values):
        if len(values) == 1:
            return cls(values[0], None)
        return cls(statistics.mean(values), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))

    def __format__(self, spec):
        spread = "" if self.half_width is None else f" ± {self.half_width:{spec.lstrip('+')}}"
        return f"{self.mean:{spec}}{spread}".replace("-", "−")


def gain(better, worse, sign=1):
    """Runs of one seed share their start and their batches, so they are compared in pairs."""
    return Interval.of([sign * (one - other) for one, other in zip(better, worse, strict=True)])


def verdict(interval):
    if interval.mean - interval.half_width > 0:
        return "holds"
    return "doesn't hold" if interval.mean + interval.half_width < WORTHWHILE else "can't tell"
