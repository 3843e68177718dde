"""Finds which of each query's nearest references share its class. The search is exact, and runs in chunks.

A float32 product ranks the references. If rounding could have changed a query's ranking, it is ranked again
in float64. There, ties count against the query: among references at the same distance, those of other classes
come first. So the order of the rows never matters.

A query of a large class has so long a ranking that float32 would nearly always leave a doubt. It is ranked in
float64 at once, by NumPy's vectorized partition and sort, which are many times faster than `topk`.
"""

import functools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from quotorch._torch.devices import products_are_exact
from quotorch._torch.precision import no_autocast, widest
from quotorch._torch.products import convolved, convolving_pays
from quotorch.evaluation._inputs import rough_median
from quotorch.evaluation._nearest import Apart

_CHUNK_ENTRIES = 6 * 2**20  # distances held at once. Under 32 MB, the allocator reuses their memory.
_BLOCKS = 16
_LONG_RANKING = 48
_LONG_CHUNK_ENTRIES = 2**22


def ranked_hits(
    queries: Tensor,
    labels: Tensor,
    gallery: Tensor | None,
    gallery_labels: Tensor,
    depths: Tensor,
    apart: Apart | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of query indices, each with a table of their hits, from nearest to furthest.

    A hit is a reference of the query's class. A query's row is at least as long as its entry in `depths`. If
    it comes twice, the later row holds: so a GPU is waited for once, and not for each chunk. Without a
    gallery, the queries search each other. What is kept `apart` comes last.
    """
    long = (depths > _LONG_RANKING) & queries.is_cpu
    unsure = (~long).nonzero()[:, 0].to(queries.device)
    depth = int(depths[~long].max()) if len(unsure) else 0
    ends = [end.double() for x in (queries, gallery) if x is not None for end in x.aminmax()]
    largest = float(torch.stack(ends).abs().max())
    apart = apart and (apart[0].to(queries.device), apart[1].to(queries.device))
    searching = functools.partial(_Search, queries, labels, gallery, gallery_labels, apart, largest)
    with no_autocast(queries.device):
        if len(unsure) and products_are_exact(queries[:0].float()):
            search, doubts = searching(torch.float32), []
            for rows in search.chunks(unsure, depth):
                hits, sure = search.rank_if_clear(rows, depth)
                doubts.append(~sure)
                yield rows, hits
            unsure = unsure[torch.cat(doubts)]
            del search
        if len(unsure) or long.any():
            search = searching(widest(queries[:1]).dtype)
            for rows in search.chunks(unsure, depth) if len(unsure) else ():
                yield rows, search.rank_with_ties(rows, depth)
            if long.any():
                yield from search.rank_by_class(long.nonzero()[:, 0], depths)


class _Search:
    def __init__(
        self,
        queries: Tensor,
        labels: Tensor,
        gallery: Tensor | None,
        gallery_labels: Tensor,
        apart: Apart | None,
        largest: float,
        dtype: torch.dtype,
    ) -> None:
        """`largest` is the largest size of any coordinate."""
        self.queries, self.labels = queries, labels
        self.gallery_labels, order = gallery_labels.sort(stable=True)  # so that each class is one slice
        self.own_columns = order.argsort() if gallery is None else None
        self.apart = apart and (apart[0], apart[1][order])
        self.dtype = dtype
        references = queries if gallery is None else gallery
        self.center = rough_median(references)  # centring keeps ‖g‖² − 2qᵀg from losing digits
        # Scaling by a power of two is exact, and keeps squares from overflowing or vanishing.
        reach = 1000 if queries.dtype == references.dtype == torch.float64 else 120
        self.scale = 2.0 ** -min(max(math.frexp(largest)[1], -reach), reach)
        # With ‖g‖² as a last column, one product gives ‖g‖² − 2qᵀg for a query q and each reference g.
        self.references = references.new_empty(references.shape[1] + 1, len(references), dtype=dtype).T
        for target, part in zip(self.references.split(4096), order.split(4096), strict=True):
            target[:, :-1] = self._standardized(references[part])
            target[:, -1] = target[:, :-1].square().sum(1)
        self.norms = self.references[:, -1].contiguous()
        self.buffer = self.norms[:0]
        # Rounding moves a squared distance by less than this, times (‖q‖ + ‖g‖)².
        self.rounding = torch.finfo(dtype).eps * (4 + math.sqrt(queries.shape[1]))

    def chunks(self, rows: Tensor, depth: int) -> tuple[Tensor, ...]:
        return rows.split(max(1, _CHUNK_ENTRIES // (len(self.references) + 4 * depth)))

    def rank_if_clear(self, rows: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """The hits, and for which queries no rounding error can have changed them."""
        distances, norms = self._shifted_distances(rows)
        values, nearest = _smallest(distances, min(depth + 1, distances.shape[1]))
        hits = self.gallery_labels[nearest] == self.labels[rows, None]
        # Any reference that could be among the nearest has ‖g‖ ≤ ‖q‖ + the last one's distance.
        reach = 2 * norms.sqrt() + (values[:, depth - 1, None] + norms).clamp_min(0).sqrt()
        close = values.diff(dim=1) <= 2 * self.rounding * reach.square() + torch.finfo(self.dtype).tiny
        matters = hits[:, 1:] != hits[:, :-1]
        # A close call at the cut always matters, as the references beyond are unknown.
        matters[:, depth - 1 :] = True
        return hits[:, :depth], ~(close & matters).any(1)

    def rank_with_ties(self, rows: Tensor, depth: int) -> Tensor:
        distances, norms = self._shifted_distances(rows)
        same = self.labels[rows, None] == self.gallery_labels
        # Add the rounding error to the distances of classmates, so that they lose every tie.
        distances.addcmul_(same, norms + self.norms + 1e-300, value=4 * self.rounding)
        return same.gather(1, _smallest(distances, depth)[1])

    def rank_by_class(self, rows: Tensor, depths: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """As `rank_with_ties`, for queries that have about their classmates' depth."""
        threads, size = torch.get_num_threads(), max(1, _LONG_CHUNK_ENTRIES // len(self.references))
        with ThreadPoolExecutor(threads) as pool:
            for chunk in rows[self.labels[rows].argsort(stable=True)].split(size):
                distances, norms = self._shifted_distances(chunk)
                classes, counts = self.labels[chunk].unique_consecutive(return_counts=True)
                starts, stops = (
                    torch.searchsorted(self.gallery_labels, classes, right=end) for end in (False, True)
                )
                parts = zip(*(one.split(counts.tolist()) for one in (chunk, distances, norms)), strict=True)
                jobs = []
                for (some, table, lengths), own in zip(
                    parts, map(slice, starts.tolist(), stops.tolist()), strict=True
                ):
                    table[:, own].add_(lengths + (self.norms[own] + 1e-300), alpha=4 * self.rounding)
                    for few, share in zip(some.chunk(threads), table.chunk(threads), strict=True):
                        jobs.append((few, share.numpy(), own, int(depths[few].max())))
                found = list(pool.map(_tagged_hits, *list(zip(*jobs, strict=True))[1:]))
                yield from zip((job[0] for job in jobs), found, strict=True)

    def _shifted_distances(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """‖q − g‖² − ‖q‖², which ranks as the distance does, and ‖q‖²."""
        queries = self._standardized(self.queries[rows])
        distances = self._product(torch.nn.functional.pad(-2 * queries, (0, 1), value=1))
        if self.own_columns is not None:
            distances.scatter_(1, self.own_columns[rows, None], torch.inf)
        if self.apart is not None:
            distances.masked_fill_(self.apart[0][rows, None] == self.apart[1], torch.inf)
        return distances, queries.square().sum(1, keepdim=True)

    @torch.no_grad()
    def _product(self, padded: Tensor) -> Tensor:
        if convolving_pays(padded, self.references.T):
            return convolved(padded, self.references.T)
        # Reuse it, as fresh memory of this size costs a third of the product's time.
        if len(self.buffer) < len(padded):
            self.buffer = padded.new_empty(len(padded), len(self.references))
        return torch.mm(padded, self.references.T, out=self.buffer[: len(padded)])

    def _standardized(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, self.dtype), copy=True).mul_(self.scale)
        return wide.sub_(self.center.to(wide.dtype) * self.scale).to(self.dtype)


def _tagged_hits(distances: np.ndarray, own: slice, depth: int) -> Tensor:
    """The hits, given which columns are of the queries' class. It overwrites the distances.

    Sorting values alone is fastest, so a distance carries in its last bit whether it is a classmate's.
    """
    bits = distances.view(np.int64)
    bits &= ~1
    bits[:, own] |= distances[:, own] < np.inf  # a query's own infinity would become NaN
    distances.partition(depth - 1)
    distances[:, :depth].sort()
    return torch.from_numpy((bits[:, :depth] & 1).astype(bool))


def _smallest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` smallest values in order, and their columns.

    topk is slow on long rows, and a minimum is fast. Fold a row into short columns: its smallest
    values lie in the `count` columns with the smallest minima, or in the remainder.
    """
    width = values.shape[1] // _BLOCKS
    if width < 8 * count:
        return values.topk(count, largest=False)
    minima = values[:, : width * _BLOCKS].unflatten(1, (_BLOCKS, width)).amin(1)
    best = minima.topk(count, largest=False, sorted=False).indices
    folded = best[:, :, None] + width * torch.arange(_BLOCKS, device=values.device)
    remainder = torch.arange(width * _BLOCKS, values.shape[1], device=values.device)
    candidates = torch.cat([folded.flatten(1), remainder.expand(len(values), -1)], 1)
    smallest, places = values.gather(1, candidates).topk(count, largest=False)
    return smallest, candidates.gather(1, places)
