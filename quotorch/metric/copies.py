"""Finds the rows that belong on one side of every split: copies, near copies, and the user's groups."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from quotorch.metric.whitening import column_statistics

_ROUNDING = 1e-4  # of a column's spread
_BLOCK_ROWS = 1024  # that are all compared with each other
_PASSES = 3  # over a larger class, as a cut between two blocks may part copies


def first_equal(x: Tensor, codes: Tensor | int = 0) -> Tensor:
    """For each row, the first one with the same numbers and the same class."""
    factors = torch.randint(2**62, (2 * x.shape[1],), generator=torch.Generator().manual_seed(0))
    words = (part.cpu().contiguous().view(torch.int32).long() for part in x.split(4096))
    return first_of(torch.cat([(part * factors[: part.shape[1]]).sum(1) for part in words]) + codes)


def first_alike(x: Tensor) -> Tensor:
    """For each row, the first one that is equal but for rounding, as when a text is embedded twice.

    A row is compared with the first in its cell of a grid over some random directions. Two grids are used, as
    a cell's edge may part two rows.
    """
    scaled, rows, random = _scaling(x)[0], torch.arange(len(x)), torch.Generator().manual_seed(0)
    directions = torch.randn(x.shape[1], 16, generator=random) / x.shape[1] ** 0.5
    cells = torch.cat([scaled(part) @ directions for part in rows.split(4096)]).div(100 * _ROUNDING).floor()
    links = [links_within(first_equal(x))]
    for first in map(first_equal, cells.chunk(2, 1)):
        for part in rows[first != rows].split(4096):
            are_alike = (scaled(part) - scaled(first[part])).square().mean(1) <= _ROUNDING**2
            links.append(torch.stack([part, first[part]], 1)[are_alike])
    return joined(len(x), torch.cat(links))


def first_of(keys: Tensor) -> Tensor:
    """For each row, the first one with the same key."""
    sets, rows = keys.unique(return_inverse=True)[1], torch.arange(len(keys))
    return rows.scatter_reduce(0, sets, rows, "amin", include_self=False)[sets]


def joined(count: int, links: Tensor) -> Tensor:
    """For each of `count` rows, the first one that the (m, 2) `links` lead to."""
    ends = tuple(links.T.int().numpy())  # SciPy 1.11 misreads 64-bit indices
    graph = coo_array((np.ones(len(links), bool), ends), shape=(count, count))
    return first_of(torch.from_numpy(connected_components(graph, directed=False)[1]))


def links_within(groups: Tensor) -> Tensor:
    return torch.stack([torch.arange(len(groups)), first_of(groups)], 1)


def _scaling(x: Tensor) -> tuple[Callable[[Tensor], Tensor], int]:
    """A function for some rows in units of their columns' spread, and the number of columns that vary."""
    mean, spread = column_statistics(x, torch.arange(len(x)))
    # Loud columns are damped. Quiet ones are not raised, as they may hold nothing but the copies' noise.
    typical = float(spread[spread > 0].cpu().median().nan_to_num(1))
    mean, scale = mean.to(x.dtype), torch.where(spread > 0, spread.clamp_min(typical), torch.inf).to(x.dtype)
    return lambda some: ((x[some] - mean) / scale).float().cpu(), max(1, int(spread.count_nonzero()))


def copies_in(x: Tensor, codes: Tensor) -> Tensor:
    """For each row, the first of its copies and near copies within its class."""
    rows, (scaled, width) = torch.arange(len(x)), _scaling(x)
    equal, random = first_equal(x, codes), torch.Generator().manual_seed(0)
    links, distinct = [links_within(equal)], rows[equal == rows]
    for members in distinct[codes[distinct].argsort(stable=True)].split(codes[distinct].bincount().tolist()):
        if len(members) >= 4:
            own = scaled(members)
            for _ in range(_PASSES if len(members) > _BLOCK_ROWS else 1):
                blocks = _blocks(own, torch.arange(len(own)), random)
                links += [members[block[_near_copies(own[block], width)]] for block in blocks]
    return joined(len(x), torch.cat(links))


def _blocks(x: Tensor, rows: Tensor, random: torch.Generator) -> Iterator[Tensor]:
    """Halve the rows again and again, across the line between two of them. Near ones stay together."""
    if len(rows) <= _BLOCK_ROWS:
        yield rows
        return
    one, other = x[rows[torch.randperm(len(rows), generator=random)[:2]]]
    for half in rows[(x[rows] @ (one - other)).argsort()].chunk(2):
        yield from _blocks(x, half, random)


def _near_copies(x: Tensor, width: int) -> Tensor:
    """Links from each row to its m nearest, where the next is at least twice as far as the m-th.

    In d dimensions, a ratio r comes by chance once in r^(d·m) rows, so few columns take a larger ratio. So do
    many rows, which are more likely a cluster of the class. More than half the class are never copies.
    """
    x = x - x.mean(0)
    lengths = x.square().sum(1, keepdim=True)
    rounding = 1e-5 * lengths
    squares = torch.addmm(lengths + lengths.T, x, x.T, alpha=-2).clamp_(min=rounding).numpy()
    nearest, counts = np.sort(squares)[:, : len(x) // 2 + 1], np.arange(1, len(x) // 2, dtype=np.float32)
    ratios = np.maximum(np.maximum(2, counts / 8), 1000 ** (1 / (width * counts)))
    radii = (nearest[:, 1:-1] * (nearest[:, 2:] > ratios**2 * nearest[:, 1:-1])).max(1, initial=0)
    some = np.flatnonzero(radii)
    places, copies = np.nonzero(squares[some] <= radii[some, None])
    return torch.from_numpy(np.stack([some[places], copies], 1))
