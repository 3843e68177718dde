"""nDCG, MRR and recall at k, for queries that search documents of which some are known to be relevant."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._torch.default_device import cpu_by_default
from quotorch._util.checks import check_count
from quotorch.evaluation._inputs import Embeddings, centring_of, checked_embeddings
from quotorch.evaluation._nearest import ExactSearch
from quotorch.evaluation._retrieval import as_they_are

_DOCUMENTS_AT_ONCE = 2**16
_NEARLY_ALL = 0.8


@dataclass(frozen=True)
class RankingScores:
    """What `ranking` returns. Each score is a mean over the queries, and looks at the k nearest documents.

    Attributes:
        ndcg: The sum of 1 / log₂(rank + 1) over the relevant ones, as a share of the most that it could be.
        mrr: One over the rank of the first relevant one, or zero if there is none.
        recall: The share of the query's relevant documents that are among them.
        queries: How many queries were scored: those that are in a pair.
    """

    ndcg: float
    mrr: float
    recall: float
    queries: int


def ranking(queries: Embeddings, documents: Embeddings, pairs: Any = None, *, k: int = 10) -> RankingScores:
    """Score how well each query finds its relevant documents among all the documents.

    The distance is Euclidean, so for the cosine give rows of length one. Ties count against the query, so
    list each document once. If nearly all the queries are rows of the corpus, as when the records of one
    table match each other, none finds itself.

    Args:
        queries: A tensor or array of shape (n, width).
        documents: The whole corpus, of shape (m, width).
        pairs: The row of a query and the row of a document that is relevant to it, for each such pair. By
            default, row i matches row i.
        k: How many results of a query count.

    Returns:
        nDCG, MRR and recall at k.
    """
    check_count("k", k)
    columns = [list(one.columns) for one in (queries, documents) if hasattr(one, "columns")]
    if columns and columns[0] != columns[-1] and set(columns[0]) == set(columns[-1]):
        raise ValueError("the queries have the documents' columns in another order: put them in one order")
    with cpu_by_default():
        asked = checked_embeddings(queries, None, "queries")
        known = checked_embeddings(documents, None, "documents").to(asked.device)
        scores = score_pairs(asked, known, checked_pairs(pairs, asked.shape, known.shape), k)
    ndcg, mrr, recall = (scores.sort(0).values.sum(0) / len(scores)).tolist()
    return RankingScores(ndcg, mrr, recall, len(scores))


def checked_pairs(pairs: Any, queries: torch.Size, documents: torch.Size) -> Tensor:
    """The distinct pairs in sorted order, for queries and documents of these shapes."""
    if queries[1] != documents[1]:
        raise ValueError(
            f"the queries are {queries[1]} wide and the documents {documents[1]}: embed both with one model"
        )
    if pairs is None:
        if queries[0] > documents[0]:
            raise ValueError(
                f"there are {queries[0]:,} queries and only {documents[0]:,} documents, so row i can't match "
                "row i: give pairs"
            )
        return torch.arange(queries[0])[:, None].repeat(1, 2)
    rows = np.asarray(pairs.cpu() if isinstance(pairs, Tensor) else pairs)
    rows = np.array(rows.tolist()) if rows.dtype == object else rows  # as pandas gives for its Int64
    if rows.ndim != 2 or rows.shape[1] != 2 or not len(rows) or rows.dtype.kind not in "iu":
        raise ValueError(
            f"pairs is {rows.dtype} of shape {rows.shape}: give integers of shape (m, 2), the row of a query "
            "and the row of a document for each pair"
        )
    for column, name, count in ((rows[:, 0], "queries", queries[0]), (rows[:, 1], "documents", documents[0])):
        for place in np.flatnonzero((column < 0) | (column >= count))[:1]:
            raise ValueError(
                f"pair {place} names row {column[place]} of the {name}, which have {count:,}: give rows "
                "counted from 0, with the query's first"
            )
    return distinct_pairs(torch.from_numpy(rows.astype(np.int64)))


def distinct_pairs(pairs: Tensor) -> Tensor:
    size = int(pairs[:, 1].max()) + 1
    keys = (pairs[:, 0] * size + pairs[:, 1]).unique()
    return torch.stack([keys // size, keys % size], 1)


def score_pairs(
    queries: Tensor, documents: Tensor, pairs: Tensor, k: int, embed: Callable[[Tensor], Tensor] = as_they_are
) -> Tensor:
    """A row of nDCG, MRR and recall for each query of the distinct `pairs`, in the order of their rows.

    `embed` is applied to the queries, and to one block of the documents at a time.
    """
    asked, places, counts = pairs[:, 0].unique(return_inverse=True, return_counts=True)
    relevant, k = places * len(documents) + pairs[:, 1], min(k, len(documents))
    hits = torch.empty(len(asked), k, dtype=torch.float64)
    # A query looks at k documents more than it has relevant ones, so that each of those can lose its ties.
    # Those with about as many search together.
    magnitudes = (counts / k).log10().ceil().clamp_min(0)
    for magnitude in magnitudes.unique():
        some = (magnitudes == magnitude).nonzero()[:, 0]
        depth = k + 1 + int(counts[some].max())
        distances, rows = _nearest(embed(queries[asked[some]]), documents, depth, embed)
        found = torch.isin(some[:, None] * len(documents) + rows, relevant)
        is_own = (documents[rows[:, 0]] == queries[asked[some]]).all(1).cpu() & ~found[:, 0]
        is_own &= (distances[:, 1:2] > distances[:, :1]).any(1)  # among equal documents, none is the query
        if is_own.double().mean() > _NEARLY_ALL:
            distances[is_own, 0] = torch.inf
        found, order = found.sort(stable=True)
        hits[some] = found.gather(1, distances.gather(1, order).argsort(stable=True))[:, :k].double()
    ranks = torch.arange(1, k + 1, dtype=torch.float64)
    discounts = 1 / (ranks + 1).log2()
    ndcg = hits @ discounts / discounts.cumsum(0)[counts.clamp_max(k) - 1]
    return torch.stack([ndcg, (hits / ranks).amax(1), hits.sum(1) / counts], 1)


def _nearest(
    queries: Tensor, documents: Tensor, count: int, embed: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The distances to each query's nearest documents, on any one scale, and their rows."""
    centred = centring_of(embed(documents[:: -(-len(documents) // 256)]))
    queries = centred(queries)
    distances, rows = torch.empty(len(queries), 0).double(), torch.empty(len(queries), 0).long()
    for first in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        block = centred(embed(documents[first : first + _DOCUMENTS_AT_ONCE]))
        more, their_rows = ExactSearch(block).nearest(queries, count)
        distances, rows = (
            torch.cat([distances, more.cpu()], 1),
            torch.cat([rows, first + their_rows.cpu()], 1),
        )
        distances, places = distances.topk(min(count, distances.shape[1]), largest=False)
        rows = rows.gather(1, places)
    return distances, rows
