"""Semi-hard mining of a small, balanced batch in NumPy, where torch's overhead exceeds the arithmetic."""

import numpy as np
from torch import Tensor

from quotorch._torch.devices import reads_are_free
from quotorch._torch.internals import function_transform_is_active

_MOST_SAMPLES = 255  # so that a count fits a byte
_MOST_COMPARISONS = 2**19


def weigh_small_batch_(table: Tensor, labels: Tensor, margin: float) -> int | None:
    """Replace the squared distances by their weights in the loss, and count the triplets.

    For any other batch, or one whose distances have overflowed, it changes nothing and returns None.
    """
    size = len(table)
    if (
        not reads_are_free(table)
        or size > _MOST_SAMPLES
        or type(table) is not Tensor
        or function_transform_is_active()
    ):
        return None
    distances, codes = table.numpy(), labels.numpy()
    order = codes.argsort(kind="stable")
    each = int((codes == codes[0]).sum())
    if (
        each < 2
        or size % each
        or size * size * each > _MOST_COMPARISONS
        or not np.isfinite(distances.trace())
    ):
        return None
    classes = codes[order].reshape(-1, each)
    if (classes[:, 0] != classes[:, -1]).any() or (classes[1:, 0] == classes[:-1, 0]).any():
        return None
    # Each anchor's positives are the classmates that follow it, wrapping round.
    places, anchors = order.argsort(), np.arange(size)
    columns = order[places // each * each + (places + np.arange(1, each)[:, None]) % each]
    positive = distances[anchors, columns][:, :, None]
    distances[anchors, columns] = distances[anchors, anchors] = np.inf
    active = ((distances > positive) & (distances < positive + distances.dtype.type(margin))).view(np.uint8)
    per_positive = active.sum(2, dtype=np.uint8)
    np.negative(active.sum(0, dtype=np.uint8), out=distances, dtype=distances.dtype)
    distances[anchors, columns] = per_positive
    return int(per_positive.sum())
