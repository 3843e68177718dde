"""Divides labelled rows: into parts to fit and to score, and into chunks in which each row has classmates."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK_ROWS = 2000
_LEAST_PIECE = 8  # a class is spread over chunks in pieces of at least this many rows
_RARE = 0.02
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


def split(
    codes: Tensor,
    rows: Tensor,
    share: float,
    *,
    by_classes: bool,
    seed: int,
    fold: int = 0,
    kept: Tensor | None = None,
) -> Split | None:
    """Hold out a share in the way that is asked for, or else in the other. None if neither is possible.

    Each part must have two classes of two rows. That takes four classes, or two classes of four rows.
    Each `fold` holds out the next share. The rows that are marked as `kept` are held out only with their
    whole class.
    """
    mixed = _Shuffled(codes, rows, seed, kept)
    spare = mixed.sizes if kept is None else mixed.classes.bincount(~kept[mixed.rows])
    paired, divisible = mixed.sizes >= 2, (mixed.sizes >= 4) & (spare >= 2)
    can_classes, can_samples = int(paired.sum()) >= 4, int(divisible.sum()) >= 2
    if not (can_classes or can_samples):
        return None
    # If few rows are in classes large enough to divide, those would be no fair sample of the data.
    samples_suit = can_samples and 4 * mixed.sizes[divisible].sum() >= mixed.sizes[paired].sum()
    by_classes = can_classes and (by_classes or not bool(samples_suit))
    if by_classes:
        count = max(2, round(share * int(paired.sum())))
        held = (paired & ((paired.cumsum(0) - 1 - fold * count) % paired.sum() < count))[mixed.classes]
    else:
        counts = ((share * mixed.sizes).round().long().clamp_min(2) * divisible)[mixed.classes]
        held = (mixed.places - fold * counts) % mixed.sizes[mixed.classes] < counts
        held &= True if kept is None else ~kept[mixed.rows]
    fitted, scored = (mixed.rows[mask].sort().values for mask in (~held, held))
    return Split(by_classes, fitted, some_rows(codes, scored, MOST_SCORED, seed))


def without_copies(x: Tensor, codes: Tensor) -> Tensor:
    """The rows to divide: one of each set of equal ones, as a copy on both sides would flatter the scores.

    If copies are rare, or nearly all there is, every row stays.
    """
    factors, hashes = torch.randint(2**62, (2 * x.shape[1],), generator=torch.Generator().manual_seed(0)), []
    for part in x.split(4096):
        bits = part.cpu().contiguous().view(torch.int32).long()
        hashes.append((bits * factors[: bits.shape[1]]).sum(1))
    sets, rows = (torch.cat(hashes) + codes).unique(return_inverse=True)[1], torch.arange(len(x))
    firsts = rows.new_zeros(int(sets.max()) + 1).scatter_reduce(0, sets, rows, "amin", include_self=False)
    can_divide = split(codes, firsts, 0.2, by_classes=False, seed=0) is not None
    return firsts.sort().values if can_divide and len(firsts) < (1 - _RARE) * len(rows) else rows
