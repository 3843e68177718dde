"""Finds labels that the rest of the data speaks against. No sample is judged by a model that has seen it.

For each of five folds, the closed-form metric is fitted to the other four. Under it, a sample's classes get
the mean of two soft votes: by the class means, and by its neighbours, for classes of several clusters.
Say the given label got the vote p, and the best class q. The label is wrong with the odds
(ε/K + q·t) / ((1 − ε)·p). There, a share ε of all labels is taken to be drawn at random from the K classes,
and t is how often other clear samples of the best class got this same label.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from quotorch._util.progress import Bar
from quotorch.evaluation._nearest import ExactSearch
from quotorch.metric.projection import Fitter, Recipe

_FOLDS, _WIDTH, _NEIGHBOURS = 5, 64, 64
_NOISE = 0.05  # ε
_CLEAR_VOTE = 0.7
_TEMPERATURES = (0.01, 0.02, 0.03, 0.045, 0.065, 0.1, 0.14, 0.2, 0.3, 0.5, 1.0)
LEAST_CLASS = 3  # of two samples that disagree, neither can be blamed


@dataclass(frozen=True)
class SuspectLabel:
    row: int
    chance: float  # that its label is wrong
    suggested: int
    evidence: list[tuple[int, float]]  # rows of the suggested class, and their distances


@dataclass(frozen=True)
class _Fold:
    rows: Tensor
    embeddings: Tensor
    means: Tensor  # zero for a class that the other folds lack
    distances: Tensor
    neighbours: Tensor

    def votes(self, codes: Tensor, temperatures: tuple[float, float]) -> Iterator[tuple[Tensor, Tensor]]:
        """Places in the fold, and their (2, places, classes) votes by the means and by the neighbours."""
        for places in torch.arange(len(self.rows)).split(max(1, 2**21 // len(self.means))):
            by_means = (self.embeddings[places] @ self.means.T / temperatures[0]).softmax(1)
            weights = (self.distances[places].float().square() / (-2 * temperatures[1])).softmax(1)
            by_neighbours = torch.zeros_like(by_means).scatter_add_(
                1, codes[self.neighbours[places]], weights
            )
            yield places, torch.stack([by_means, by_neighbours])


def doubted_labels(features: Tensor, codes: Tensor, *, progress: bool) -> list[SuspectLabel]:
    """The labels that are more likely wrong than right, the most doubtful first."""
    sizes, parts = codes.bincount(), _folds_of(codes)
    if len(sizes) < 2 or int(sizes.max()) < LEAST_CLASS:
        return []
    folds = [
        _judged(features, codes, parts == fold)
        for fold in Bar(
            parts.unique().tolist(), desc="judging labels", unit="fold", disable=not progress, delay=1
        )
    ]
    floor = _NOISE / len(sizes)
    temperatures = _likeliest_temperatures(folds[:1] if len(codes) > 20_000 else folds, codes, floor)
    own_votes, best_votes, best = torch.empty(len(codes)), torch.empty(len(codes)), torch.empty_like(codes)
    for fold in folds:
        for places, both in fold.votes(codes, temperatures):
            votes, rows = both.mean(0), fold.rows[places]
            own_votes[rows] = votes.gather(1, codes[rows, None])[:, 0]
            best_votes[rows], best[rows] = votes.max(1)
    against = floor + best_votes * _confusion_rates(best, codes, best_votes > _CLEAR_VOTE)
    chances = against / (against + (1 - _NOISE) * own_votes)
    doubted, doubts = (chances > 0.5) & (sizes[codes] >= LEAST_CLASS), []
    for fold in folds:
        for place in doubted[fold.rows].nonzero()[:, 0].tolist():
            row = int(fold.rows[place])
            first = (codes[fold.neighbours[place]] != best[row]).int().argsort(stable=True)[:3]
            near = zip(
                fold.neighbours[place, first].tolist(), fold.distances[place, first].tolist(), strict=True
            )
            doubts.append(SuspectLabel(row, float(chances[row]), int(best[row]), list(near)))
    return sorted(doubts, key=lambda doubt: -doubt.chance)


def _confusion_rates(best: Tensor, codes: Tensor, clear: Tensor) -> Tensor:
    """t for each sample. It doesn't count the sample itself, nor one more, which may be chance."""
    pairs, sizes = best * (int(codes.max()) + 1) + codes, best.bincount(clear.float()).clamp_min(1)
    kinds = pairs.unique(return_inverse=True)[1]
    others = (kinds.bincount(clear.float())[kinds] - 2 * clear).clamp_min(0)
    return (others / sizes[best] * (best != codes)).float()


def _folds_of(codes: Tensor) -> Tensor:
    """Each sample's fold. The samples of each class are dealt round in a random order."""
    shuffled = torch.randperm(len(codes), generator=torch.Generator().manual_seed(0))
    order = shuffled[codes[shuffled].argsort(stable=True)]
    return order.argsort() % _FOLDS


def _judged(features: Tensor, codes: Tensor, held: Tensor) -> _Fold:
    rows, others = held.nonzero()[:, 0], (~held).nonzero()[:, 0]
    fitter = Fitter(features, codes, others, width=min(_WIDTH, features.shape[1]), seed=0, iterations=0)
    embeddings = fitter.fit(Recipe())(features)
    known = embeddings[others]
    sums = known.new_zeros(int(codes.max()) + 1, known.shape[1]).index_add_(0, codes[others], known)
    distances, neighbours = ExactSearch(known).nearest(embeddings[rows], _NEIGHBOURS)
    return _Fold(rows, embeddings[rows], normalize(sums), distances.float(), others[neighbours])


def _likeliest_temperatures(folds: list[_Fold], codes: Tensor, floor: float) -> tuple[float, float]:
    """For each kind of vote, the temperature under which the given labels are likeliest."""
    likelihoods = torch.zeros(len(_TEMPERATURES), 2)
    for at, temperature in enumerate(_TEMPERATURES):
        for fold in folds:
            for places, both in fold.votes(codes, (temperature, temperature)):
                own = both[:, torch.arange(len(places)), codes[fold.rows[places]]]
                likelihoods[at] += (floor + (1 - _NOISE) * own).log().sum(1)
    by_means, by_neighbours = likelihoods.argmax(0).tolist()
    return _TEMPERATURES[by_means], _TEMPERATURES[by_neighbours]
