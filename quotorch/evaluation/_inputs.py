"""Embeddings and labels, checked once before any score."""

import math
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from quotorch._torch.devices import products_are_exact
from quotorch._torch.precision import off_mps, working_dtype
from quotorch._util.arrays import as_tensor
from quotorch._util.labels import Labels, encode_labels

Embeddings = Tensor | np.ndarray


def warn_of_one_class(labels: Labels, gallery_labels: Labels | None = None) -> None:
    if len(encode_labels(labels if gallery_labels is None else gallery_labels)[0]) == 1:
        warnings.warn(
            "the references are all of one class, so even random embeddings score perfectly", stacklevel=3
        )


def checked_embeddings(embeddings: Embeddings, codes: Tensor | None, name: str) -> Tensor:
    embeddings = as_tensor(embeddings)
    if embeddings.dim() != 2 or embeddings.numel() == 0:
        raise ValueError(f"`{name}` has shape {tuple(embeddings.shape)}: give a non-empty (n, width) array")
    if codes is not None and len(embeddings) != len(codes):
        raise ValueError(f"`{name}` has {len(embeddings)} rows for {len(codes)} labels: give one label a row")
    x = off_mps(embeddings.detach())  # ties are settled in float64
    x = x.to(working_dtype(x.dtype)) if x.is_floating_point() else x.double()
    broken = (~(x.amax(1).isfinite() & x.amin(1).isfinite())).nonzero()
    if len(broken):
        raise ValueError(
            f"`{name}` has NaN or infinity in {len(broken)} of its rows, first in row {int(broken[0])}: "
            "non-finite embeddings cannot be ranked, and usually mean that training diverged"
        )
    return x


def rough_median(x: Tensor) -> Tensor:
    """A centre that no outlier spoils. In deterministic mode, a GPU refuses `median` along a dimension."""
    some = x[:: math.ceil(len(x) / 256)]
    return some.sort(0).values[(len(some) - 1) // 2]


def centring_of(x: Tensor) -> Callable[[Tensor], Tensor]:
    """A shift and a scaling that keep all rankings, and after which products of such rows lose few digits."""
    some, center = x[:: math.ceil(len(x) / 256)], rough_median(x)
    largest = float((some - center).abs().max()) or float(center.abs().max())
    scale = 2.0 ** -max(math.frexp(largest)[1], -120)
    dtype = x.dtype if products_are_exact(x) else torch.float64
    return lambda rows: (rows - center).to(dtype).mul_(scale)
