"""The triplet loss [‖a − p‖² − ‖a − n‖² + margin]₊, without ever listing triplets.

Once mining has fixed the active triplets, their sum is a weighted sum of squared distances, plus
the margin times their number. Mining only has to count how often each pair takes part.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quotorch._checks import check_choice, check_count, check_positive
from quotorch._precision import no_autocast
from quotorch.losses._pairs import (
    centered,
    checked_batch,
    positives_of,
    squared_distances,
    weighted_distance_sum,
)

# Up to this many positives an anchor, a pass for each is faster than a binary search among them.
_FEW_POSITIVES = 32
_MINED_ENTRIES = 2**22  # distances at a time, as mining needs up to 15 tables of their size


class _Counts(NamedTuple):
    positive: Tensor  # (anchors, k): the active triplets of each positive in the table
    negative: Tensor  # (anchors, batch): the active triplets of each negative
    triplets: Tensor  # how many triplets the mean is over


class TripletLoss(torch.nn.Module):
    """The mean triplet loss on squared distances, in O(batch²) memory.

    Args:
        margin: how much further than the positive a negative must be.
        mining: the triplets that the mean is over.
            ``"semihard"``: for each anchor and positive, the closest negative that is no closer
            than the positive, or the furthest if all are closer.
            ``"semihard-all"``: all with d(a, p) < d(a, n) < d(a, p) + margin.
            ``"hard"``: for each anchor, the furthest positive and the closest negative.
            ``"all"``: every triplet, satisfied ones included.
        max_positives: use only this many positives an anchor: the classmates that follow it in
            the batch, wrapping round. In a shuffled batch that is a random choice.

    A batch with no triplet gives a zero that backpropagates.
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
        embeddings, labels = checked_batch(embeddings, labels)
        with no_autocast(embeddings.device):
            x = centered(embeddings)
            table = squared_distances(x.detach())
            margins = table.trace()  # zero, or NaN if a distance has overflowed
            triplets, rows = table.new_zeros(()), max(1, _MINED_ENTRIES // len(x))
            for start in range(0, len(x), rows):
                counts = self._weigh_(table, labels, slice(start, start + rows))
                margins.add_(counts.positive.sum(), alpha=self.margin)
                triplets += counts.triplets
            return (weighted_distance_sum(x, table) + margins) / triplets.clamp_min(1)

    def _weigh_(self, table: Tensor, labels: Tensor, anchors: slice) -> _Counts:
        """Replace these anchors' distances in the table by the distances' weights in the loss."""
        distances = table[anchors]
        columns, real = positives_of(labels, self.max_positives, anchors)
        # Padding, and what is no negative, is infinitely far.
        positive = torch.where(real, distances.gather(1, columns), torch.inf)
        counts = self._mine(positive, distances.masked_fill_(labels[anchors, None] == labels, torch.inf))
        distances.copy_(counts.negative.neg_()).scatter_add_(1, columns, counts.positive)
        return counts

    def _mine(self, positive: Tensor, negative: Tensor) -> _Counts:
        if self.mining in ("all", "semihard-all"):
            count = _count_by_comparing if positive.shape[1] <= _FEW_POSITIVES else _count_by_searching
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
    """Each positive's and each negative's active triplets, by one pass over the negatives a positive."""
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
    """The same counts. Of an anchor's sorted positives, a negative's active ones are a run [first, stop)."""
    positive, order = positive.sort(1)
    first = torch.searchsorted(positive + margin, negative, right=True)
    if semihard:
        stop = torch.searchsorted(positive, negative)
    else:
        stop = positive.isfinite().sum(1, keepdim=True).expand_as(first)
    first = torch.minimum(first, stop, out=first)
    # +1 where a run starts and −1 where it stops: the running sum is each positive's count.
    one = positive.new_ones(()).expand_as(negative)
    edges = positive.new_zeros(len(positive), positive.shape[1] + 1)
    edges = edges.scatter_add(1, first, one) - edges.scatter_add(1, stop, one)
    per_positive = torch.empty_like(positive).scatter_(1, order, edges.cumsum(1)[:, :-1])
    return per_positive, torch.sub(stop, first, out=first).to(positive.dtype)
