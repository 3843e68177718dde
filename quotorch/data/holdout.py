"""The division of the data into a part to train on and a part to judge by."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from quotorch._util.errors import UserError
from quotorch.data.samples import Samples, some_of


@dataclass(frozen=True)
class Holdout:
    kind: Literal["classes", "samples", "nothing"]  # with nothing held out, the training rows are judged
    training: Tensor
    validation: Tensor


def without_lone_samples(samples: Samples) -> Samples:
    sizes = Counter(samples.labels)
    lone = [repr(label) for label, size in sizes.items() if size == 1]
    if len(sizes) - len(lone) < 2:
        raise UserError(
            f"training needs two classes of two samples or more, and the data has {len(sizes) - len(lone)}"
            + (f"; these have one sample: {some_of(lone)}" if lone else "")
        )
    if not lone:
        return samples
    warnings.warn(
        f"skipped, as a class of one sample has no pair to learn from: {some_of(lone)}", stacklevel=1
    )
    return samples.paired()
