"""The search for a recipe from pairs, and its verdict.

Each recipe is scored on five folds of the queries. For the verdict, each fold is scored under the recipe that
the other four choose, so no query chooses the recipe that it judges.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quotorch._util.progress import Bar
from quotorch.evaluation._gain import standard_error
from quotorch.evaluation._relevance import score_pairs
from quotorch.metric.pairs import FOLDS, PairRecipe, Pairs
from quotorch.metric.selection import FEW_COLUMNS, SHRINKAGES, improved
from quotorch.metric.whitening import are_uneven

_K = 10
_MOST_QUERIES = 500  # that a fold scores
_WORTH_A_MAP = 0.003  # of nDCG, beyond the standard error
_LEAST_WIDTH = 8


@dataclass(frozen=True)
class Verdict:
    """A row of nDCG, MRR and recall for each held-out query against the whole corpus, and its group."""

    before: Tensor
    after: Tensor
    groups: Tensor


class PairSearch:
    """`width` and `normalize` fix those settings, unless they are None. `bar` counts the trials."""

    def __init__(self, pairs: Pairs, width: int | None, normalize: bool | None, bar: Bar) -> None:
        self.pairs, self.width, self.normalize, self.bar = pairs, width, normalize, bar
        self.columns = pairs.queries.shape[1]
        self._scored = [self._pairs_to_score(fold) for fold in range(FOLDS)]
        groups = torch.empty(len(pairs.queries), dtype=torch.long).index_copy_(
            0, pairs.rows[:, 0], pairs.groups
        )
        asked = [one[:, 0].unique() for one in self._scored]
        self._groups = groups[torch.cat(asked)]
        self._folds = torch.arange(FOLDS).repeat_interleave(torch.tensor([len(one) for one in asked]))
        self._trials: dict[PairRecipe, Tensor] = {}

    def run(self) -> tuple[PairRecipe, Verdict | None]:
        """The recipe for all the pairs, and what new queries can expect, if there are enough to tell."""
        narrowed = (self.width or self.columns) < self.columns
        if not self.pairs.folds.any():
            return self._default() if narrowed else PairRecipe(self.columns, bool(self.normalize)), None
        baseline = max(
            (PairRecipe(self.columns, normalize) for normalize in (False, True)),
            key=lambda recipe: float(self._ndcg(recipe).mean()) - 1e-3 * recipe.normalize,
        )
        plain = baseline if self.normalize is None else PairRecipe(self.columns, self.normalize)
        best, *by_fold = (
            self._choose(self._folds != fold, None if narrowed else plain) for fold in (-1, *range(FOLDS))
        )
        before = self._against_all([baseline] * FOLDS)
        unchanged = before if plain == baseline else self._against_all([plain] * FOLDS)
        if best != plain:
            after = self._against_all(by_fold)
            if narrowed or after[:, 0].mean() > unchanged[:, 0].mean():
                return best, Verdict(before, after, self._groups)
        return plain, Verdict(before, unchanged, self._groups)

    def trials(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(one) | {"ndcg": float(ndcg.mean())} for one, ndcg in self._trials.items()]

    def _default(self) -> PairRecipe:
        few = self.columns < FEW_COLUMNS
        return PairRecipe(
            self.width or self.columns,
            not few if self.normalize is None else self.normalize,
            shrinkage=0.3,
            center=True,
            standardize=few and are_uneven(self.pairs.spread),
        )

    def _choose(self, asked: Tensor, plain: PairRecipe | None) -> PairRecipe:
        """The best recipe for the queries that are marked. It must clearly beat `plain`."""

        def gains(new: PairRecipe, old: PairRecipe) -> Tensor:
            return (self._ndcg(new) - self._ndcg(old))[asked]

        def clear_gain(new: PairRecipe, old: PairRecipe) -> float:
            return float(gains(new, old).mean()) - standard_error(gains(new, old), self._groups[asked])

        def gain_or_saving(new: PairRecipe, old: PairRecipe) -> float:
            return float(gains(new, old).mean()) + 1e-9 * (old.n_components - new.n_components)

        scaling = {
            "standardize": (False, True)[: 1 + are_uneven(self.pairs.spread)],
            "center": (True, False),
            "normalize": (True, False) if self.normalize is None else (self.normalize,),
        }
        best = improved(self._default(), scaling, clear_gain)
        best = improved(best, {"shrinkage": SHRINKAGES}, clear_gain)
        best = improved(best, scaling, clear_gain)  # another shrinkage may favour another scaling
        if self.width is None:
            widths = [
                2**power for power in range((self.columns - 1).bit_length()) if 2**power >= _LEAST_WIDTH
            ]
            best = improved(best, {"n_components": widths}, gain_or_saving)
        return best if plain is None or clear_gain(best, plain) > _WORTH_A_MAP else plain

    def _ndcg(self, recipe: PairRecipe) -> Tensor:
        """Of each scored query, among its fold's relevant documents and the sample of the corpus."""
        if recipe not in self._trials:
            scores = []
            for fold, rows in enumerate(self._scored):
                some, places = torch.cat([rows[:, 1], self.pairs.sample]).unique(return_inverse=True)
                among_some = torch.stack([rows[:, 0], places[: len(rows)]], 1)
                scores.append(self._scores(recipe, fold, self.pairs.documents[some], among_some)[:, 0])
            self._trials[recipe] = torch.cat(scores)
            self.bar.update()
        return self._trials[recipe]

    def _against_all(self, recipes: list[PairRecipe]) -> Tensor:
        documents = self.pairs.documents
        return torch.cat(
            [self._scores(one, at, documents, self._scored[at]) for at, one in enumerate(recipes)]
        )

    def _scores(self, recipe: PairRecipe, fold: int, documents: Tensor, rows: Tensor) -> Tensor:
        return score_pairs(self.pairs.queries, documents, rows, _K, self.pairs.fit(recipe, without=fold))

    def _pairs_to_score(self, fold: int) -> Tensor:
        rows = self.pairs.rows[self.pairs.folds == fold]
        asked = rows[:, 0].unique()
        return rows[torch.isin(rows[:, 0], asked[:: max(1, -(-len(asked) // _MOST_QUERIES))])]
