"""Recall@K, MAP@R and R-precision (Musgrave et al., 2020), and the nearest-neighbour error."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quotorch._torch.default_device import cpu_by_default
from quotorch._util.checks import check_count
from quotorch._util.labels import Labels, encode_labels
from quotorch._util.magnitudes import unit_length
from quotorch.evaluation._inputs import Embeddings, checked_embeddings, warn_of_one_class
from quotorch.evaluation._nearest import Apart
from quotorch.evaluation._own_rows import own_rows
from quotorch.evaluation._ranking import ranked_hits

_ROUNDING = 1e-4  # of MAP@R: features that have length one already differ by less from themselves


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

    Ties count against the query. Queries with no reference of their class are left out. If most queries are
    rows of the gallery too, none of those finds itself.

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
    with cpu_by_default():
        warn_of_one_class(labels, gallery_labels)
        task = _Task(embeddings, labels, gallery, gallery_labels).without_own_rows()
        return task.scores(max(ks, default=1)).averaged(ks)


@dataclass(frozen=True)
class QueryScores:
    """The scores of each query that has a reference of its own class."""

    rows: Tensor  # its place among all the queries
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
    apart: Apart | None = None,
) -> QueryScores:
    """With `apart`, a query finds no reference that has its own number, such as that of its group."""
    return _Task(embeddings, labels, gallery, gallery_labels, apart).scores(largest_k)


def baseline(
    score: Callable[[Callable[[Tensor], Tensor]], QueryScores],
) -> tuple[Callable[[Tensor], Tensor], QueryScores]:
    """What every gain is measured from: the features at length one, or as they are if that scores better.

    `score` is given the function to apply to the features. The better one comes back, with its scores.
    """
    scaled, raw = score(unit_length), score(as_they_are)
    lengths_matter = raw.average_precision.mean() > scaled.average_precision.mean() + _ROUNDING
    return (as_they_are, raw) if lengths_matter else (unit_length, scaled)


def as_they_are(features: Tensor) -> Tensor:
    return features


def knn_error(
    embeddings: Embeddings,
    labels: Labels,
    *,
    gallery: Embeddings | None = None,
    gallery_labels: Labels | None = None,
) -> float:
    """Score how often an embedding's nearest neighbour has another class.

    A tie counts as an error. Every query counts, so one whose class has no reference is an error too.
    If most queries are rows of the gallery too, none of those finds itself.

    Args:
        embeddings: The queries, as a tensor or array of shape (n, width).
        labels: An integer or a string for each query.
        gallery: The references, of shape (m, width). Without a gallery, each query searches the others.
        gallery_labels: An integer or a string for each row of the gallery.

    Returns:
        The share of queries that are errors.
    """
    with cpu_by_default():
        warn_of_one_class(labels, gallery_labels)
        misses = _Task(embeddings, labels, gallery, gallery_labels).without_own_rows().misses()
    return int(misses.sum()) / len(misses)


def first_misses(
    embeddings: Embeddings,
    labels: Labels,
    gallery: Embeddings | None = None,
    gallery_labels: Labels | None = None,
) -> Tensor:
    """For each query, whether its nearest reference has another class."""
    return _Task(embeddings, labels, gallery, gallery_labels).misses()


def classmates_of(codes: Tensor, gallery_codes: Tensor, apart: Apart | None) -> Tensor:
    """How many references of its own class each query can find."""
    classes = int(max(codes.max(), gallery_codes.max())) + 1
    sizes = gallery_codes.bincount(minlength=classes)[codes]
    if apart is None:
        return sizes
    asked, known = apart[0] * classes + codes, (apart[1] * classes + gallery_codes).sort().values
    return sizes - (torch.searchsorted(known, asked, right=True) - torch.searchsorted(known, asked))


class _Task:
    """Checked queries and references."""

    def __init__(
        self,
        embeddings: Embeddings,
        labels: Labels,
        gallery: Embeddings | None,
        gallery_labels: Labels | None,
        apart: Apart | None = None,
    ) -> None:
        if (gallery is None) != (gallery_labels is None):
            raise ValueError("give both gallery and gallery_labels, or neither")
        _, codes = encode_labels(labels, *([] if gallery_labels is None else [gallery_labels]))
        self.labels, self.gallery_labels = codes[0], codes[-1]
        self.queries = checked_embeddings(embeddings, self.labels, "embeddings")
        self.gallery, self.apart = None, apart
        if gallery is None and apart is not None and len(apart[0].unique()) == len(apart[0]):
            self.apart = None  # no query finds itself anyway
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

    def without_own_rows(self) -> "_Task":
        if self.gallery is not None:
            own = own_rows(self.queries, self.labels, self.gallery, self.gallery_labels)
            self.apart = None if own is None else (own, torch.arange(self.references))
        return self

    def scores(self, largest_k: int) -> QueryScores:
        themselves = (torch.arange(len(self.labels)),) * 2 if self.gallery is None else None
        classmates = classmates_of(self.labels, self.gallery_labels, self.apart or themselves)
        if not classmates.any():
            raise ValueError("no query has a reference of its own class, so there is nothing to retrieve")
        per_query = self.queries.new_zeros(len(classmates), 3, dtype=torch.float64)
        relevant = classmates.clamp_min(1).to(per_query.device)
        for rows, hits in self._hits(classmates.clamp_min(largest_k).clamp_max(self.references)):
            ranks, r = (
                torch.arange(1, hits.shape[1] + 1, dtype=torch.float64, device=hits.device),
                relevant[rows],
            )
            found, first = hits.max(1)
            counted = hits.double().mul_(ranks <= r[:, None])
            so_far = counted.cumsum(1)
            per_query[rows, 0] = torch.where(found, first + 1, torch.inf).double()
            per_query[rows, 1] = counted.mul_(so_far).div_(ranks).sum(1) / r
            per_query[rows, 2] = so_far[:, -1] / r
        scored = classmates.nonzero()[:, 0]
        return QueryScores(scored, self.labels[scored], *per_query.cpu()[scored].T)

    def misses(self) -> Tensor:
        misses = self.queries.new_empty(len(self.queries), dtype=torch.bool)
        for rows, hits in self._hits(torch.ones(len(misses), dtype=torch.long)):
            misses[rows] = ~hits[:, 0]
        return misses.cpu()

    def _hits(self, depths: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        labels = self.labels.to(self.queries.device)
        gallery_labels = labels if self.gallery is None else self.gallery_labels.to(labels.device)
        return ranked_hits(self.queries, labels, self.gallery, gallery_labels, depths, self.apart)
