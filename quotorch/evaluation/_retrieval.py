"""Recall@K, MAP@R and R-precision (Musgrave et al., 2020), and the nearest-neighbour error."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quotorch._util.checks import check_count
from quotorch._util.labels import Labels, encode_labels
from quotorch.evaluation._inputs import Embeddings, checked_embeddings, warn_of_one_class
from quotorch.evaluation._ranking import ranked_hits


@dataclass(frozen=True)
class RetrievalScores:
    """What `retrieval` returns. Below, R is the number of references that have a query's class.

    Attributes:
        recall: For each K, the share of queries with a classmate among their K nearest references.
        map_at_r: The mean average precision at R. For one query, it is the sum of the precision at each
            classmate among the R nearest, divided by R.
        r_precision: The mean share of classmates among the R nearest references.
        queries: How many queries were scored: those with at least one reference of their class.
    """

    recall: dict[int, float]
    map_at_r: float
    r_precision: float
    queries: int


def retrieval(
    embeddings: Embeddings,
    labels: Labels,
    *,
    ks: Iterable[int] = (1, 2, 4, 8),
    gallery: Embeddings | None = None,
    gallery_labels: Labels | None = None,
) -> RetrievalScores:
    """Score how well each embedding, as a query, finds the references of its own class.

    Ties count against the query. Queries with no reference of their class are left out.

    Args:
        embeddings: The queries, as a tensor or array of shape (n, width).
        labels: An integer or a string for each query.
        ks: The values of K for Recall@K.
        gallery: The references, of shape (m, width). Without a gallery, each query searches the others.
        gallery_labels: An integer or a string for each row of the gallery.

    Returns:
        Recall@K, MAP@R and R-precision.
    """
    ks = list(ks) if isinstance(ks, Iterable) else [ks]
    for k in ks:
        check_count("each of ks", k)
    warn_of_one_class(labels, gallery_labels)
    return score_queries(embeddings, labels, max(ks, default=1), gallery, gallery_labels).averaged(ks)


@dataclass(frozen=True)
class QueryScores:
    """The scores of each query that has a reference of its own class."""

    codes: Tensor  # its class, as a number
    first_hit: Tensor  # the rank of its nearest classmate, or infinity if that is beyond the depth searched
    average_precision: Tensor
    r_precision: Tensor

    def averaged(self, ks: Iterable[int] = (1, 2, 4, 8)) -> RetrievalScores:
        count = len(self.codes)
        # Summed in sorted order, so that even the last digit ignores the order of the rows.
        return RetrievalScores(
            recall={int(k): int((self.first_hit <= k).sum()) / count for k in ks},
            map_at_r=float(self.average_precision.sort().values.sum()) / count,
            r_precision=float(self.r_precision.sort().values.sum()) / count,
            queries=count,
        )


def score_queries(
    embeddings: Embeddings,
    labels: Labels,
    largest_k: int = 8,
    gallery: Embeddings | None = None,
    gallery_labels: Labels | None = None,
    in_gallery: Tensor | None = None,
) -> QueryScores:
    """`in_gallery` marks the queries that the gallery holds too, and that must not find themselves."""
    task = _Task(embeddings, labels, gallery, gallery_labels)
    classmates = task.classmates() - (0 if in_gallery is None else in_gallery.long())
    if not classmates.any():
        raise ValueError("no query has a reference of its own class, so there is nothing to retrieve")
    depths = task.classmates().clamp_min(largest_k + (in_gallery is not None)).clamp_max(task.references)
    per_query = torch.zeros(len(classmates), 3, dtype=torch.float64)
    for rows, hits in task.hits(depths):
        ranks = torch.arange(1, hits.shape[1] + 1, dtype=torch.float64)
        if in_gallery is not None:  # such a query's first hit is itself, so the later ranks move up
            later = torch.nn.functional.pad(hits[:, 1:], (0, 1))
            hits = torch.where(in_gallery[rows, None] & (hits.cumsum(1) > 0), later, hits)
        r = classmates[rows].clamp_min(1)
        found, first = hits.max(1)
        counted = hits.double().mul_(ranks <= r[:, None])
        so_far = counted.cumsum(1)
        per_query[rows, 0] = torch.where(found, first + 1, torch.inf).double()
        per_query[rows, 1] = counted.mul_(so_far).div_(ranks).sum(1) / r
        per_query[rows, 2] = so_far[:, -1] / r
    return QueryScores(task.labels[classmates > 0], *per_query[classmates > 0].T)


def knn_error(
    embeddings: Embeddings,
    labels: Labels,
    *,
    gallery: Embeddings | None = None,
    gallery_labels: Labels | None = None,
) -> float:
    """Score how often an embedding's nearest neighbour has another class.

    A tie counts as an error. Every query counts, so one whose class has no reference is an error too.

    Args:
        embeddings: The queries, as a tensor or array of shape (n, width).
        labels: An integer or a string for each query.
        gallery: The references, of shape (m, width). Without a gallery, each query searches the others.
        gallery_labels: An integer or a string for each row of the gallery.

    Returns:
        The share of queries that are errors.
    """
    warn_of_one_class(labels, gallery_labels)
    misses = first_misses(embeddings, labels, gallery, gallery_labels)
    return int(misses.sum()) / len(misses)


def first_misses(
    embeddings: Embeddings,
    labels: Labels,
    gallery: Embeddings | None = None,
    gallery_labels: Labels | None = None,
) -> Tensor:
    """For each query, whether its nearest reference has another class."""
    task = _Task(embeddings, labels, gallery, gallery_labels)
    misses = torch.empty(len(task.queries), dtype=torch.bool)
    for rows, hits in task.hits(torch.ones(len(misses), dtype=torch.long)):
        misses[rows] = ~hits[:, 0]
    return misses


class _Task:
    """Checked queries and references."""

    def __init__(
        self,
        embeddings: Embeddings,
        labels: Labels,
        gallery: Embeddings | None,
        gallery_labels: Labels | None,
    ) -> None:
        if (gallery is None) != (gallery_labels is None):
            raise ValueError("give both gallery and gallery_labels, or neither")
        self.classes, codes = encode_labels(labels, *([] if gallery_labels is None else [gallery_labels]))
        self.labels, self.gallery_labels = codes[0], codes[-1]
        self.queries = checked_embeddings(embeddings, self.labels, "embeddings")
        self.gallery = None
        if gallery is not None:
            self.gallery = checked_embeddings(gallery, self.gallery_labels, "gallery").to(self.queries.device)
            if self.gallery.shape[1] != self.queries.shape[1]:
                raise ValueError(
                    f"the embeddings are {self.queries.shape[1]} wide and the gallery "
                    f"{self.gallery.shape[1]}: embed both with the same model"
                )
        self.references = len(self.gallery_labels) - (gallery is None)
        if self.references == 0:
            raise ValueError("a single embedding has no neighbour: give more, or a gallery")

    def classmates(self) -> Tensor:
        sizes = self.gallery_labels.bincount(minlength=len(self.classes))
        return sizes[self.labels] - int(self.gallery is None)

    def hits(self, depths: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        labels, gallery_labels = (x.to(self.queries.device) for x in (self.labels, self.gallery_labels))
        for rows, hits in ranked_hits(self.queries, labels, self.gallery, gallery_labels, depths):
            yield rows.cpu(), hits.cpu()
