"""The 95 % interval of a gain in retrieval, from the same queries' scores before and after."""

import math

from torch import Tensor


def gain_interval(
    gains: Tensor, codes: Tensor, *, new_classes: bool, fixed_gallery: bool = False
) -> tuple[float, float]:
    """`gains` has each query's score after minus before. They searched each other, or a `fixed_gallery`.

    With `new_classes` the interval covers other classes like these, so each class is one observation.
    Otherwise it covers other samples of the same classes.
    """
    from scipy.stats import t

    mean = float(gains.mean())
    units = codes.unique(return_inverse=True)[1] if new_classes else None
    deviations = gains - mean if units is None else units.bincount(gains - mean)
    count = len(deviations)
    if count < 2:
        return -1.0, 1.0
    error = math.sqrt(count / (count - 1) * float(deviations.square().sum())) / len(gains)
    # Without a gallery the queries are not independent. Each is also a reference, which up to doubles the
    # error of a mean over pairs, and two confused classes both lose, which up to doubles the variance.
    dependence = 1 if fixed_gallery else math.sqrt(2) if new_classes else 2
    half_width = float(t.ppf(0.975, count - 1)) * error * dependence
    return max(mean - half_width, -1.0), min(mean + half_width, 1.0)
