"""The 95 % interval of a gain in retrieval, from the same queries' scores before and after."""

import math

from torch import Tensor


def gain_interval(
    gains: Tensor, units: Tensor | None = None, *, new_classes: bool = False, fixed_gallery: bool = False
) -> tuple[float, float]:
    """`gains` has each query's score after minus before. They searched each other, or a `fixed_gallery`.

    Queries with the same number in `units` are one observation: those of a group or, if the interval is to
    cover `new_classes`, of a class.
    """
    from scipy.stats import t

    count = len(gains if units is None else units.unique())
    if count < 2:
        return -1.0, 1.0
    # Without a gallery the queries are not independent. Each is also a reference, which up to doubles the
    # error of a mean over pairs, and two confused classes both lose, which up to doubles the variance.
    dependence = 1 if fixed_gallery else math.sqrt(2) if new_classes else 2
    mean = float(gains.mean())
    half_width = float(t.ppf(0.975, count - 1)) * standard_error(gains, units) * dependence
    return max(mean - half_width, -1.0), min(mean + half_width, 1.0)


def standard_error(values: Tensor, units: Tensor | None = None) -> float:
    """Of the values' mean, where only the units are independent."""
    deviations = values - values.mean()
    if units is not None:
        deviations = units.unique(return_inverse=True)[1].bincount(deviations)
    count = len(deviations)
    return math.sqrt(count / max(count - 1, 1) * float(deviations.square().sum())) / len(values)
