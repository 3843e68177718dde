"""The triplet loss [‖a − p‖² − ‖a − n‖² + margin]₊, without ever listing triplets.

Once mining has fixed the active triplets, their sum is a weighted sum of squared distances, plus
the margin times their number. Mining only has to count how often each pair takes part.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quotorch._torch.internals import function_transform_is_active
from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_choice, check_count, check_positive
from quotorch.losses._pairs import (
    centered,
    checked_batch,
    positives_of,
    squared_distances,
    weighted_distance_sum,
)
from quotorch.losses._small_batches import weigh_small_batch_

# Up to this many positives for each anchor, one pass for each is faster than a binary search among them.
_FEW_POSITIVES = 32
_MINED_ENTRIES = 2**22  # mine this many distances at a time, as mining needs up to 15 tables of that size


class _Counts(NamedTuple):
    positive: Tensor  # (anchors, k): how many active triplets each positive is in
    negative: Tensor  # (anchors, batch): how many active triplets each negative is in
    triplets: Tensor  # how many triplets the mean is over


class TripletLoss(torch.nn.Module):
    """The mean of [d(a, p) − d(a, n) + margin]₊ over mined triplets, where d is the squared distance.

    A triplet is an anchor a, a positive p of its class, and a negative n of another class. The loss takes
    O(batch²) memory. A batch with no triplet gives a zero that backpropagates.

    Args:
        margin: How much further from the anchor than the positive a negative must be.
        mining: Which triplets the mean is over. `"semihard"` takes, for each anchor and positive, the closest
            negative that is no closer than the positive, or the furthest if all are closer. `"semihard-all"`
            takes every triplet whose negative is further than the positive, by less than the margin, as
            pytorch-metric-learning mines. `"hard"` takes each anchor's furthest positive and closest
            negative. `"all"` takes every triplet, satisfied ones included.
        max_positives: Use at most this many positives for each anchor: the classmates that follow it in the
            batch, wrapping round. In a shuffled batch, that is a random choice.
    """

    def __init__(self, *, margin: float = 0.2, mining: str = "semihard", max_positives: int | None = None):
        super().__init__()
        check_positive("margin", margin, or_zero=True)
        check_choice("mining", mining, ("semihard", "semihard-all", "hard", "all"))
        if max_positives is not None:
            check_count("max_positives", max_positives)
        self.margin = margin
        self.mining = mining
        self.max_positives = max_positives

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of one batch.

        Args:
            embeddings: A tensor of shape (batch, width).
            labels: An integer for each embedding.

        Returns:
            The loss, as a scalar.
        """
        embeddings, labels = checked_batch(embeddings, labels)
        with no_autocast(embeddings.device):
            x = centered(embeddings)
            table = squared_distances(x.detach())
            if self.mining == "semihard-all" and self.max_positives is None:
                count = weigh_small_batch_(table, labels, self.margin)
                if count is not None:
                    return weighted_distance_sum(x, table) / max(count, 1) + self.margin * (count > 0)
            margins = table.trace()  # zero, or NaN if a distance has overflowed
            triplets, rows = table.new_zeros(()), max(1, _MINED_ENTRIES // len(x))
            for start in range(0, len(x), rows):
                counts = self._weigh_(table, labels, slice(start, start + rows))
                margins.add_(counts.positive.sum(), alpha=self.margin)
                triplets = triplets + counts.triplets
            return (weighted_distance_sum(x, table) + margins) / triplets.clamp_min(1)

    def _weigh_(self, table: Tensor, labels: Tensor, anchors: slice) -> _Counts:
        """Replace these anchors' distances in the table by the distances' weights in the loss."""
        distances = table[anchors]
        columns, real = positives_of(labels, self.max_positives, anchors)
        # Set the padding among the positives, and the classmates among the negatives, infinitely far.
        positive = torch.where(real, distances.gather(1, columns), torch.inf)
        counts = self._mine(positive, distances.masked_fill_(labels[anchors, None] == labels, torch.inf))
        distances.copy_(counts.negative.neg_()).scatter_add_(1, columns, counts.positive)
        return counts

    def _mine(self, positive: Tensor, negative: Tensor) -> _Counts:
        if self.mining in ("all", "semihard-all"):
            # Comparing needs `out=`, which torch.func lacks.
            compares = positive.shape[1] <= _FEW_POSITIVES and not function_transform_is_active()
            count = _count_by_comparing if compares else _count_by_searching
            per_positive, per_negative = count(positive, negative, self.margin, self.mining != "all")
            if self.mining == "all":
                triplets = (positive.isfinite().sum(1) * negative.isfinite().sum(1)).sum()
                return _Counts(per_positive, per_negative, triplets)
            return _Counts(per_positive, per_negative, per_positive.sum())
        if self.mining == "hard":
            furthest = positive.nan_to_num(posinf=-torch.inf).argmax(1, keepdim=True)
            positive = torch.full_like(positive, torch.inf).scatter_(
                1, furthest, positive.gather(1, furthest)
            )
            chosen = negative.argmin(1, keepdim=True).expand_as(positive)
        else:
            ordered, order = negative.sort(1)
            last = (negative.isfinite().sum(1, keepdim=True) - 1).clamp_min(0)
            chosen = order.gather(1, torch.searchsorted(ordered, positive).minimum(last))
        return _count_chosen_negatives(positive, negative, chosen, self.margin)

    def extra_repr(self) -> str:
        return f"margin={self.margin}, mining={self.mining!r}, max_positives={self.max_positives}"


def _count_chosen_negatives(positive: Tensor, negative: Tensor, chosen: Tensor, margin: float) -> _Counts:
    distance = negative.gather(1, chosen)
    real = positive.isfinite() & distance.isfinite()
    active = (real & (distance < positive + margin)).to(positive.dtype)
    return _Counts(active, torch.zeros_like(negative).scatter_add_(1, chosen, active), real.sum())


def _count_by_comparing(
    positive: Tensor, negative: Tensor, margin: float, semihard: bool
) -> tuple[Tensor, Tensor]:
    """Count the active triplets of each positive and negative, by comparing every such pair."""
    limits = (positive + margin).nan_to_num_(posinf=-torch.inf)
    per_positive, per_negative = [], torch.zeros_like(negative)
    active, beyond = torch.empty_like(negative), torch.empty_like(negative)  # floats compare fastest
    for distance, limit in zip(positive.split(1, 1), limits.split(1, 1), strict=True):
        torch.lt(negative, limit, out=active)
        if semihard:
            active *= torch.gt(negative, distance, out=beyond)
        per_negative += active
        per_positive.append(active.sum(1))
    return torch.stack(per_positive, 1), per_negative


def _count_by_searching(
    positive: Tensor, negative: Tensor, margin: float, semihard: bool
) -> tuple[Tensor, Tensor]:
    """Make the same counts by binary search.

    Once an anchor's positives are sorted, those that are active with one negative are a run [first, stop).
    """
    positive, order = positive.sort(1)
    first = torch.searchsorted(positive + margin, negative, right=True)
    if semihard:
        stop = torch.searchsorted(positive, negative)
    else:
        stop = positive.isfinite().sum(1, keepdim=True).expand_as(first)
    first = first.minimum(stop)
    # +1 where a run starts and −1 where it stops: the running sum is each positive's count.
    one = positive.new_ones(()).expand_as(negative)
    edges = positive.new_zeros(len(positive), positive.shape[1] + 1)
    edges = edges.scatter_add(1, first, one) - edges.scatter_add(1, stop, one)
    per_positive = torch.empty_like(positive).scatter_(1, order, edges.cumsum(1)[:, :-1])
    return per_positive, (stop - first).to(positive.dtype)
