"""Finds the queries that are rows of their gallery, where no ids say so."""

import math

import torch
from torch import Tensor

from quotorch.evaluation._inputs import centring_of
from quotorch.evaluation._nearest import ExactSearch

_PROBES = 64
_ROUNDING = 1e-3  # of the rows' usual distance from their centre; it allows for a copy in float16
_MOST_EQUAL = 8  # rows of the gallery, among which a query looks for its own


def own_rows(queries: Tensor, codes: Tensor, gallery: Tensor, gallery_codes: Tensor) -> Tensor | None:
    """The row of the gallery that each query is, or −1. None unless most queries are such rows.

    A new query equals a row about as often as one row equals another, which is often for short codes. So the
    queries must do so by half their number more than that, and by two standard errors.
    """
    centred = centring_of(gallery)
    search, queries = ExactSearch(centred(gallery)), centred(queries)
    radius = _ROUNDING * float(_spaced(search.gallery).norm(dim=1).mean())

    def share_with(count: int, rows: Tensor) -> float:
        return float((search.nearest(_spaced(rows), count)[0][:, -1] <= radius).double().mean())

    if share_with(1, queries) < 0.25:
        return None
    distances, rows = (one.cpu() for one in search.nearest(queries, _MOST_EQUAL))
    found, first = ((distances <= radius) & (gallery_codes[rows] == codes[:, None])).max(1)
    own = torch.where(found, rows.gather(1, first[:, None])[:, 0], -1)
    by_chance = share_with(2, search.gallery)
    return (
        own if len(own[found].unique()) > (0.5 + by_chance) * len(queries) + math.sqrt(len(queries)) else None
    )


def _spaced(rows: Tensor) -> Tensor:
    return rows[:: math.ceil(len(rows) / _PROBES)]
