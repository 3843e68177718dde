"""Divides labelled rows: into parts to fit and to score, and into chunks in which each row has classmates."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quotorch.metric.copies import copies_in, first_of, joined, links_within

_CHUNK_ROWS = 2000
_LEAST_PIECE = 8  # a class is spread over chunks in pieces of at least this many rows
MOST_SCORED = 6000  # scoring takes time in the square of this


@dataclass(frozen=True)
class Split:
    by_classes: bool  # whether whole classes are held out, or some samples of each
    fitted: Tensor
    scored: Tensor


class _Shuffled:
    """Rows sorted by class, with the classes and the rows of each in a random order."""

    def __init__(self, codes: Tensor, rows: Tensor, seed: int, last: Tensor | None = None) -> None:
        random = torch.Generator().manual_seed(seed)
        rows = rows[torch.randperm(len(rows), generator=random)]
        rows = rows if last is None else rows[last[rows].argsort(stable=True)]
        present, classes = codes[rows].unique(return_inverse=True)
        self.classes, order = torch.randperm(len(present), generator=random)[classes].sort(stable=True)
        self.rows, self.sizes = rows[order], self.classes.bincount()
        self.places = torch.arange(len(rows)) - (self.sizes.cumsum(0) - self.sizes)[self.classes]


def into_chunks(codes: Tensor, rows: Tensor, seed: int) -> list[Tensor]:
    """Divide the rows into chunks of about 2,000, each with its classmates side by side."""
    mixed, count = _Shuffled(codes, rows, seed), math.ceil(len(rows) / _CHUNK_ROWS)
    pieces = (mixed.sizes // _LEAST_PIECE).clamp(1, count)
    chunks = ((pieces.cumsum(0) - pieces)[mixed.classes] + mixed.places % pieces[mixed.classes]) % count
    return list(mixed.rows[chunks.argsort(stable=True)].split(chunks.bincount().tolist()))


def some_rows(codes: Tensor, rows: Tensor, most: int, seed: int) -> Tensor:
    """All the rows, or about `most` of them that keep some classmates each."""
    if len(rows) <= most:
        return rows
    return torch.cat(into_chunks(codes, rows, seed)[: max(1, most // _CHUNK_ROWS)]).sort().values


def groups_of(x: Tensor, codes: Tensor, given: Tensor | None = None) -> Tensor:
    """A number for each row, which it shares with its near copies and with the rows of its `given` group.

    If that leaves too few to divide, the copies are the data's own clusters or codes, and count as samples.
    """
    rows = torch.arange(len(codes))
    given = rows if given is None else given
    groups = joined(len(rows), torch.cat([links_within(copies_in(x, codes)), links_within(given)]))
    return given if split(codes, rows, 0.2, by_classes=False, seed=0, groups=groups) is None else groups


def split(
    codes: Tensor,
    rows: Tensor,
    share: float,
    *,
    by_classes: bool,
    seed: int,
    fold: int = 0,
    kept: Tensor | None = None,
    groups: Tensor | None = None,
) -> Split | None:
    """Hold out a share in the way that is asked for, or else in the other. None if neither is possible.

    Each `fold` holds out the next share. No group is on both sides. The rows that are marked as `kept` are
    held out only with their whole class.
    """
    groups = torch.arange(len(codes)) if groups is None else groups
    leaders, spanning = torch.arange(len(codes)), int(codes.max()) + 1
    leaders[rows] = rows[first_of(groups[rows])]
    # A group is drawn through its first row, among those of its class or among those that span classes.
    strata = codes.index_fill(0, leaders[rows][codes[rows] != codes[leaders[rows]]], spanning)
    kept = None if kept is None else kept.index_fill(0, leaders[kept], True)
    drawn = _Shuffled(strata, leaders[rows].unique(), seed, kept)
    free = torch.ones(len(drawn.rows), dtype=torch.bool) if kept is None else ~kept[drawn.rows]
    spans = strata[drawn.rows] == spanning
    sizes = drawn.sizes[drawn.classes]
    divisible = (sizes + spans >= 4) & (drawn.classes.bincount(free)[drawn.classes] >= 2)
    counts = (share * sizes).round().long().clamp_min(2)
    held = divisible & free & ((drawn.places - fold * counts) % sizes < counts)

    def in_groups(mask: Tensor) -> Tensor:
        return torch.isin(leaders[rows], drawn.rows[mask])

    def usable(of_classes: bool, fitted: Tensor, scored: Tensor) -> Split | None:
        """It takes two classes to fit to, and two in which a query can find a row of another group."""
        fitted, scored = rows[fitted].sort().values, rows[scored].sort().values
        if int((codes[fitted].bincount() > 1).sum()) < 2 or len(paired_classes(codes, scored, groups)) < 2:
            return None
        return Split(of_classes, fitted, some_rows(codes, scored, MOST_SCORED, seed))

    of_samples = usable(False, ~in_groups(held), in_groups(held))
    paired = paired_classes(codes, rows, groups)
    # If few rows are in classes large enough to divide, those would be no fair sample of the data.
    samples_suit = 4 * in_groups(divisible).sum() >= torch.isin(codes[rows], paired).sum()
    if len(paired) < 4 or (of_samples and samples_suit and not by_classes):
        return of_samples
    order = codes[_Shuffled(codes, rows, seed).rows].unique_consecutive()
    order, count = order[torch.isin(order, paired)], max(2, round(share * len(paired)))
    new = torch.isin(codes[rows], order.roll(-fold * count)[:count])
    return usable(True, ~new & ~in_groups(spans & held), new & ~in_groups(spans & ~held)) or of_samples


def paired_classes(codes: Tensor, rows: Tensor, groups: Tensor) -> Tensor:
    """The classes that these rows have in two groups or more."""
    own = groups[rows]
    return codes[rows][own != own[first_of(codes[rows])]].unique()
