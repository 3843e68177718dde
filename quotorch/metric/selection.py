"""The search for a recipe, by cross-validation within the rows that it is given.

It starts from a default, and tries the closed forms, then the solver's pull and loss, then its temperature.
Each round takes what lowers the errors most clearly, and changes nothing for less than the standard error.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from quotorch._util.progress import Bar
from quotorch.evaluation._gain import standard_error
from quotorch.evaluation._retrieval import QueryScores, first_misses, score_queries
from quotorch.metric.projection import Fitter, Projection, Recipe
from quotorch.metric.splits import Split, some_rows, split
from quotorch.metric.whitening import are_uneven, column_statistics

USUAL_ITERATIONS = 25
FEW_COLUMNS = 16  # fewer are taken for measurements, whose lengths matter, and not for an embedding
_SMALL_ROWS = 2000  # are few enough to search twice
_FIRST_ROWS = 12_000  # on which all the settings are searched
_SECOND_ROWS = 60_000  # on which larger data then tries the pull and the temperature again
_ROWS_OF_ALL_FOLDS = 18_000  # small data gets up to four folds, as one would choose by luck
_LUCKY_QUERIES = 5  # errors that are added to each side, so that a ratio of very few decides nothing

SHRINKAGES = (0.03, 0.1, 0.3, 0.6, 0.9, 1.0)
_PULL, _CONTRAST, _TEMPERATURE = {"pull": (0.1, 1.0)}, {"contrast": (0.0, 0.3)}, {"temperature": (0.03, 0.1)}
_ON_MORE_ROWS = ({"pull": (0.03, 0.1, 1.0)}, _TEMPERATURE)
_MOST_REFINEMENTS = 9

Options = Mapping[str, Sequence[Any]]  # some settings, each with the values to try
AnyRecipe = TypeVar("AnyRecipe", bound=Any)


def improved(best: AnyRecipe, options: Options, gain: Callable[[AnyRecipe, AnyRecipe], float]) -> AnyRecipe:
    """The combination of these options with the largest `gain` over the best so far, if any has one."""
    combinations = (
        dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())
    )
    rivals = [dataclasses.replace(best, **changes) for changes in combinations]
    return max([best, *rivals], key=lambda rival: 0 if rival == best else gain(rival, best))


@dataclass(frozen=True)
class Trial:
    """A recipe's scores on the folds. The tensors have an entry for each query."""

    recipe: Recipe
    rows: int  # how many were divided into the folds
    recall_at_1: float
    misses: Tensor  # how often its first result was wrong
    precisions: Tensor
    units: Tensor  # the queries of one unit are not independent

    @property
    def map_at_r(self) -> float:
        return float(self.precisions.mean())

    def clear_gain_over(self, other: "Trial") -> float:
        """By what share the errors are lower than the other's, less the standard error of that.

        A wrong first result counts twice, because MAP@R alone would buy tight classes with wrong nearest
        neighbours.
        """
        gains = 2 * _fall(other.misses, self.misses) + _fall(1 - other.precisions, 1 - self.precisions)
        return float(gains.mean()) - standard_error(gains, self.units)

    def as_dict(self) -> dict[str, Any]:
        return {
            **dataclasses.asdict(self.recipe),
            "rows": self.rows,
            "recall_at_1": self.recall_at_1,
            "map_at_r": self.map_at_r,
        }


def _fall(before: Tensor, after: Tensor) -> Tensor:
    """Each query's fall in its error, as a share of the mean error."""
    return (before - after) / ((before + after).mean() / 2 + _LUCKY_QUERIES / len(before))


OnTrial = Callable[[Trial, int, int], None]  # is told a trial, its number, and the most that there can be


@dataclass(frozen=True)
class Search:
    """What to fit to, and within which bounds.

    Attributes:
        x: The features, on the device that computes.
        codes: Each row's class, as a number, on the CPU.
        groups: Each row's group, in the same way.
        normalize: True or False fixes that setting, and None lets the search choose it.
        spare: As for `Fitter`.
    """

    x: Tensor
    codes: Tensor
    groups: Tensor
    width: int
    unseen_classes: bool
    normalize: bool | None
    iterations: int
    seed: int
    progress: bool = False
    spare: bool = False

    def fit(self, rows: Tensor, recipe: Recipe, label: str) -> Projection:
        """The map of these rows under a recipe. `label` names its progress bar."""
        shown = self.progress and recipe.pull is not None
        with Bar(total=self.iterations, desc=label, unit="step", disable=not shown) as bar:

            def count(_: object) -> None:
                bar.update()

            projection = self._fitter(rows).fit(recipe, count)
            bar.total = bar.n  # the solver may have converged sooner
        return projection

    def fit_all(self, recipe: Recipe, trials: list[Trial]) -> tuple[Projection, Recipe, list[Trial]]:
        """The map of all the rows, once a recipe has been chosen on most of them and judged on the rest.

        Small data is searched again as a whole, or the luck of what was held out would decide the map.
        """
        search, rows = self, torch.arange(len(self.codes))
        if len(rows) <= _SMALL_ROWS:
            search = dataclasses.replace(self, seed=0)
            recipe, trials = search.choose(rows)
        return search.fit(rows, recipe, "refitting"), recipe, trials

    def choose(self, rows: Tensor, on_trial: OnTrial | None = None) -> tuple[Recipe, list[Trial]]:
        """The best recipe for these rows, and every trial. Too few rows get the default, untried."""
        some, trials = some_rows(self.codes, rows, _FIRST_ROWS, self.seed), list[Trial]()
        best, closed_forms = self._default(some)
        most = math.prod(map(len, closed_forms.values())) + _MOST_REFINEMENTS
        with Bar(total=most, desc="choosing", unit="trial", disable=not self.progress) as bar:

            def record(trial: Trial) -> None:
                trials.append(trial)
                bar.update()
                if on_trial is not None:
                    on_trial(trial, len(trials), most)

            gain = self._comparison(some, record)
            if gain is None:
                return best, []
            best = improved(best, closed_forms, gain)
            if self.iterations:
                best = improved(best, _PULL | _CONTRAST, gain)
            if best.pull is not None:
                best = improved(best, _TEMPERATURE, gain)
                if len(rows) > 2 * _FIRST_ROWS:
                    more = some_rows(self.codes, rows, _SECOND_ROWS, self.seed)
                    gain = self._comparison(more, record) or gain
                    for options in _ON_MORE_ROWS:
                        best = improved(best, options, gain)
            bar.total = bar.n
        return best, trials

    def split(self, rows: Tensor, share: float, fold: int = 0) -> Split | None:
        return split(
            self.codes,
            rows,
            share,
            by_classes=self.unseen_classes,
            seed=self.seed,
            fold=fold,
            groups=self.groups,
        )

    def score(self, embeddings: Tensor, rows: Tensor) -> QueryScores:
        """The rows search each other, but not their own groups."""
        return score_queries(embeddings, self.codes[rows], 1, apart=(self.groups[rows],) * 2)

    def units(self, part: Split, scores: QueryScores) -> Tensor:
        """The same number for those of its scored queries that are one observation."""
        return (self.codes if part.by_classes else self.groups)[part.scored[scores.rows]]

    def _default(self, rows: Tensor) -> tuple[Recipe, Options]:
        """The recipe to start from, and the settings of the closed form, which depend on each other."""
        uneven, few = are_uneven(column_statistics(self.x, rows)[1]), self.x.shape[1] < FEW_COLUMNS
        lengths = (not few, few) if self.normalize is None else (self.normalize,)
        options = {"standardize": (False, True)[: 1 + uneven], "shrinkage": SHRINKAGES, "normalize": lengths}
        return Recipe(standardize=uneven and few, normalize=lengths[0]), options

    def _fitter(self, rows: Tensor) -> Fitter:
        return Fitter(
            self.x,
            self.codes,
            rows,
            width=self.width,
            seed=self.seed,
            iterations=self.iterations,
            groups=self.groups,
            spare=self.spare,
        )

    def _comparison(
        self, rows: Tensor, record: Callable[[Trial], None]
    ) -> Callable[[Recipe, Recipe], float] | None:
        """A function for one recipe's clear gain over another on folds of these rows, if they have any."""
        count = min(4, max(1, _ROWS_OF_ALL_FOLDS // len(rows)))
        parts = (self.split(rows, 0.25, fold) for fold in range(count))
        folds = [(part, self._fitter(part.fitted)) for part in parts if part is not None]

        @functools.cache
        def trial_of(recipe: Recipe) -> Trial:
            columns = zip(*(self._scored(part, fitter.fit(recipe)) for part, fitter in folds), strict=True)
            hits, *per_query = map(torch.cat, columns)
            record(trial := Trial(recipe, len(rows), float(hits.mean()), *per_query))
            return trial

        return (lambda new, old: trial_of(new).clear_gain_over(trial_of(old))) if folds else None

    def _scored(self, part: Split, project: Projection) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each query: whether its nearest fellow query is a classmate, and its entries in a `Trial`."""
        embeddings = project(self.x[part.scored])
        scores = self.score(embeddings, part.scored)
        hits = (scores.first_hit == 1).double()
        misses = 1 - hits
        if not part.by_classes:  # new samples will search the old ones too
            known = project(self.x[part.fitted]), self.codes[part.fitted]
            misses = (misses + first_misses(embeddings, self.codes[part.scored], *known)[scores.rows]) / 2
        return hits, misses, scores.average_precision, self.units(part, scores)
