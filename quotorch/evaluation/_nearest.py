"""Exact nearest-neighbour search, in memory that doesn't grow with the gallery.

A float32 product scores a block of the gallery at a time. Sorting the scores would cost more than the
product, so only the best score of each run of a few rows is kept. The k nearest rows lie in the k best runs,
and the distances to those few rows are then computed again in float64.

`_ranking.py` keeps whole rows of scores instead. That is a quarter faster when every row is a query, and half
as fast for a large gallery.
"""

import math

import torch
from torch import Tensor

from quotorch._torch.precision import no_autocast
from quotorch._util.progress import Bar

_QUERIES_AT_ONCE = 1024
_BLOCK_SCORES = 2**19  # a block stays in the processor's cache
_KEPT_SCORES = 2**21  # of runs, before the best are picked from them
_LONGEST_RUN = 32
SAME = 3e-3  # embeddings of length one that are nearer than this differ only by rounding
_SPARE_RUNS = 4  # for those that float32 puts in the wrong order

# A number for each query, and one for each row of the gallery. A query never finds a row of its own number.
Apart = tuple[Tensor, Tensor]


class ExactSearch:
    def __init__(self, gallery: Tensor) -> None:
        self.gallery = gallery
        halves = torch.linalg.vector_norm(gallery, dim=1).square() / 2
        # qᵀg − ‖g‖²/2 ranks as the distance does. Where all lengths are one, qᵀg is enough.
        self._halves = None if bool(((halves - 0.5).abs() < 1e-6).all()) else halves

    def nearest(
        self,
        queries: Tensor,
        count: int,
        *,
        apart: Apart | None = None,
        beyond: float = 0.0,
        progress: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Each query's distances to its nearest rows, and those rows.

        A row that is kept `apart`, or is nearer than `beyond`, counts as infinitely far.
        """
        size, width = self.gallery.shape
        count = min(count, size)
        run = min(_LONGEST_RUN, max(1, math.isqrt(size // (count * width))))
        at_once = max(1, min(_QUERIES_AT_ONCE, 2**20 // count))
        distances = queries.new_empty(len(queries), count, dtype=torch.float64)
        rows, offsets = (
            torch.empty_like(distances, dtype=torch.long),
            torch.arange(run, device=queries.device),
        )
        with (
            no_autocast(queries.device),
            Bar(total=len(queries), desc="searching", unit="query", disable=not progress, delay=1) as bar,
        ):
            for some in torch.arange(len(queries), device=queries.device).split(at_once):
                runs = self._best_runs(queries[some], count + _SPARE_RUNS, run, _part(apart, some), beyond)
                step = max(1, _BLOCK_SCORES // (runs.shape[1] * run * width))
                for few, their_runs in zip(some.split(step), runs.split(step), strict=True):
                    candidates = (their_runs.sort().values[:, :, None] * run + offsets).flatten(1)
                    exact = self._distances(queries[few], candidates, _part(apart, few))
                    values, places = exact.masked_fill_(exact < beyond, torch.inf).sort(stable=True)
                    distances[few] = values[:, :count]
                    rows[few] = candidates.gather(1, places[:, :count]).clamp_max(size - 1)
                bar.update(len(some))
        return distances, rows

    def _best_runs(self, queries: Tensor, count: int, run: int, apart: Apart | None, beyond: float) -> Tensor:
        ceiling = (queries.square().sum(1) + (self._halves is None) - beyond**2) / 2
        size, asked = len(self.gallery), max(1, len(queries))
        block = max(1, _BLOCK_SCORES // (asked * run)) * run
        stretch = max(1, _KEPT_SCORES * run // (asked * block)) * block
        buffer = queries.new_empty(min(block, size + run), len(queries))
        best, best_runs = queries.new_empty(len(queries), 0), queries.new_empty(len(queries), 0).long()
        for first in range(0, size, stretch):
            maxima = queries.new_empty(math.ceil(min(stretch, size - first) / run), len(queries))
            for place, target in enumerate(maxima.split(block // run)):
                scores = buffer[: len(target) * run]
                self._score(queries, first + place * block, apart, scores)
                if beyond:
                    scores.masked_fill_(scores > ceiling, -torch.inf)
                torch.amax(scores.unflatten(0, (len(target), run)), 1, out=target)
            values, runs = maxima.T.contiguous().topk(min(count, len(maxima)), sorted=False)
            best, best_runs = torch.cat([best, values], 1), torch.cat([best_runs, runs + first // run], 1)
            best, places = best.topk(min(count, best.shape[1]), sorted=False)
            best_runs = best_runs.gather(1, places)
        return best_runs

    def _score(self, queries: Tensor, start: int, apart: Apart | None, out: Tensor) -> None:
        """Fill `out` with a row of scores for each row of the gallery from `start` on."""
        rows = slice(start, start + len(out))
        part = self.gallery[rows]
        scores = torch.mm(part, queries.T, out=out[: len(part)])
        if self._halves is not None:
            scores.sub_(self._halves[rows, None])
        if apart is not None:
            scores.masked_fill_(apart[1][rows, None] == apart[0], -torch.inf)
        out[len(part) :] = -torch.inf

    def _distances(self, queries: Tensor, candidates: Tensor, apart: Apart | None) -> Tensor:
        rows = candidates.clamp_max(len(self.gallery) - 1)
        distances = torch.linalg.vector_norm(self.gallery[rows].double() - queries[:, None], dim=2)
        barred = rows != candidates
        if apart is not None:
            barred |= apart[1][rows] == apart[0][:, None]
        return distances.masked_fill_(barred, torch.inf)


def _part(apart: Apart | None, queries: Tensor) -> Apart | None:
    return None if apart is None else (apart[0][queries], apart[1])
