"""A batch's distances and pairs, in at least float32 whatever the embeddings' dtype."""

import torch
from torch import Tensor

from quotorch._torch.devices import reads_are_free
from quotorch._torch.precision import working_dtype


def checked_batch(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Check a batch. Return its embeddings in at least float32, and its labels on the same device."""
    if embeddings.dim() != 2 or len(embeddings) == 0 or not embeddings.is_floating_point():
        raise ValueError(
            f"embeddings are {embeddings.dtype} of shape {tuple(embeddings.shape)}: "
            "give a floating-point (batch, width) tensor with at least one row"
        )
    try:
        labels = torch.as_tensor(labels, device=embeddings.device)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a loss takes integer labels: number the classes first ({error})") from error
    if labels.shape != embeddings.shape[:1]:
        raise ValueError(
            f"labels have shape {tuple(labels.shape)} for {len(embeddings)} embeddings: "
            f"give one label an embedding, as ({len(embeddings)},)"
        )
    if labels.is_floating_point():
        raise ValueError(f"labels have dtype {labels.dtype}: give integers, with `labels.long()`")
    return embeddings.to(working_dtype(embeddings.dtype)), labels.long()


def centered(embeddings: Tensor) -> Tensor:
    """Shift the embeddings near zero. Distances stay the same, and ‖a‖² + ‖b‖² − 2aᵀb cancels fewer digits.

    The shift is the median of three rows. Unlike a mean, that ignores an outlier, and keeps exact ties exact.
    """
    rows = embeddings.detach()
    first, middle, last = rows[0], rows[len(rows) // 2], rows[-1]
    return embeddings - middle.clamp(first.minimum(last), first.maximum(last))


def squared_distances(x: Tensor) -> Tensor:
    gram = x @ x.T
    norms = gram.diagonal()
    return (norms[:, None] + norms).sub_(gram, alpha=2)


def weighted_distance_sum(x: Tensor, weights: Tensor) -> Tensor:
    """Σ wᵢⱼ‖xᵢ − xⱼ‖² for constant weights. It takes one product forward, and one backward."""
    degree = weights.sum(0).add_(weights.sum(1))
    return torch.dot(x.flatten(), torch.addmm(degree[:, None] * x, weights, x, alpha=-2).flatten())


def positives_of(labels: Tensor, most: int | None, anchors: slice) -> tuple[Tensor, Tensor]:
    """Each anchor's classmates, as a padded (anchors, k) table of indices and a mask of its real entries.

    A row lists at most `most` classmates: those that follow the anchor in the batch, wrapping round.
    """
    ordered, order = labels.sort(stable=True)
    own = labels[anchors].contiguous()
    start = torch.searchsorted(ordered, own)
    size = torch.searchsorted(ordered, own, right=True) - start
    width = max(int(size.max()) - 1 if reads_are_free(labels) else len(labels) - 1, 1)
    offsets = torch.arange(1, min(width, most or width) + 1, device=labels.device)
    place = (order.argsort()[anchors] - start)[:, None] + offsets
    return order[start[:, None] + place % size[:, None]], offsets < size[:, None]
