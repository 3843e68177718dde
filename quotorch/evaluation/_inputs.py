"""Embeddings and labels, checked once before any score."""

import warnings

import numpy as np
from torch import Tensor

from quotorch._torch.precision import off_mps, working_dtype
from quotorch._util.arrays import as_tensor
from quotorch._util.labels import Labels, encode_labels

Embeddings = Tensor | np.ndarray


def warn_of_one_class(labels: Labels, gallery_labels: Labels | None = None) -> None:
    if len(encode_labels(labels if gallery_labels is None else gallery_labels)[0]) == 1:
        warnings.warn(
            "the references are all of one class, so even random embeddings score perfectly", stacklevel=3
        )


def checked_embeddings(embeddings: Embeddings, codes: Tensor, name: str) -> Tensor:
    embeddings = as_tensor(embeddings)
    if embeddings.dim() != 2 or embeddings.numel() == 0:
        raise ValueError(f"`{name}` has shape {tuple(embeddings.shape)}: give a non-empty (n, width) array")
    if len(embeddings) != len(codes):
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
