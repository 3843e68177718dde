"""Matching queries and documents: their folds, and the closed-form map from them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from quotorch._torch.precision import widest
from quotorch.evaluation._relevance import distinct_pairs
from quotorch.metric.copies import copies_in, first_alike, joined, links_within
from quotorch.metric.projection import Projection
from quotorch.metric.whitening import Whitening, column_scale, column_statistics

FOLDS = 5
_LEAST_GROUPS = 2 * FOLDS
_MOST_IN_A_GROUP = 5  # queries, on average. With more, as in an FAQ, new queries ask for known documents.
_MOST_DOCUMENTS = 20_000  # that stand for the corpus
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class PairRecipe:
    """The settings that the search chooses."""

    n_components: int
    normalize: bool
    shrinkage: float | None = None  # None keeps the features as they are
    center: bool = False  # whether the documents' mean is taken away
    standardize: bool = False


class Pairs:
    """Equal rows count as one query or one document, as when a passage is listed with each of its questions.

    Attributes:
        rows: The row of a query and of a document for each pair, on the CPU.
        groups: A number for each pair. The pairs of a group are held out together.
        folds: Each pair's fold. All are in the first if there are too few groups to divide.
        sample: The rows of some documents, at random.
    """

    def __init__(self, queries: Tensor, documents: Tensor, rows: Tensor, seed: int) -> None:
        kept, places = first_alike(documents).unique(return_inverse=True)
        self.queries, self.documents = queries, documents if len(kept) == len(documents) else documents[kept]
        self.rows = distinct_pairs(torch.stack([first_alike(queries)[rows[:, 0]], places[rows[:, 1]]], 1))
        random = torch.Generator().manual_seed(seed)
        self.sample = torch.randperm(len(kept), generator=random)[:_MOST_DOCUMENTS]
        self.groups = self._groups()
        count = int(self.groups.max()) + 1
        self.groups = torch.randperm(count, generator=random)[self.groups]
        self.folds = self.groups % (FOLDS if count >= _LEAST_GROUPS else 1)
        self.mean, self.spread = column_statistics(self.documents, self.sample)
        self._differences = [self._moment_of_differences(self.folds == fold) for fold in range(FOLDS)]
        self._covariance = sum(
            (centred := widest(self.documents[part]) - self.mean).T @ centred
            for part in self.sample.split(_ROWS_AT_ONCE)
        ) / len(self.sample)
        self._whitening = functools.lru_cache(FOLDS)(self._whitening_of)

    def fit(self, recipe: PairRecipe, without: int | None = None) -> Projection:
        """Whiten by the differences q − d of all the pairs, or of those outside one fold."""
        mean = self.mean if recipe.center else torch.zeros_like(self.mean)
        if recipe.shrinkage is None:
            return Projection(mean, torch.ones_like(mean).diag(), recipe.normalize)
        whitening = self._whitening(recipe.standardize, recipe.center, without)
        mapping = torch.matmul(*whitening.start(recipe.shrinkage, recipe.n_components))
        scale = column_scale(self.spread, standardize=recipe.standardize)
        return Projection(mean, (widest(mapping) / scale[:, None]).T, recipe.normalize)

    def _groups(self) -> Tensor:
        """Near copies belong together. So do queries that share a document, unless that joins many."""
        asked, queries = self.rows[:, 0].unique(return_inverse=True)
        found, documents = self.rows[:, 1].unique(return_inverse=True)
        copies = copies_in(self.queries[asked], torch.zeros_like(asked))[queries]
        shared = copies_in(self.documents[found], torch.zeros_like(found))[documents]
        linked = joined(len(self.rows), torch.cat([links_within(copies), links_within(shared)]))
        sizes = linked.unique(return_counts=True)[1]
        least = max(_LEAST_GROUPS, len(copies.unique()) / _MOST_IN_A_GROUP)
        can_divide = len(sizes) >= least and 2 * sizes.max() <= len(linked)
        return (linked if can_divide else copies).unique(return_inverse=True)[1]

    def _moment_of_differences(self, mask: Tensor) -> tuple[Tensor, float]:
        """Σ w·(q − d)(q − d)ᵀ and Σ w, where the weights w of each query's pairs add up to one."""
        rows, total = self.rows[mask], self.mean.new_zeros(len(self.mean), len(self.mean))
        weights = 1 / rows[:, 0].bincount()[rows[:, 0]].double()
        for part, their_weights in zip(rows.split(_ROWS_AT_ONCE), weights.split(_ROWS_AT_ONCE), strict=True):
            differences = widest(self.queries[part[:, 0]]) - widest(self.documents[part[:, 1]])
            total.addmm_(differences.T * their_weights.to(total), differences)
        return total, float(weights.sum())

    def _whitening_of(self, standardize: bool, center: bool, without: int | None) -> Whitening:
        moments, weights = zip(
            *(one for fold, one in enumerate(self._differences) if fold != without), strict=True
        )
        total = self._covariance if center else self._covariance + self.mean.outer(self.mean)
        scale = column_scale(self.spread, standardize=standardize)
        within = torch.stack(moments).sum(0) / sum(weights)
        return Whitening(within / scale.outer(scale), total / scale.outer(scale), len(scale))
