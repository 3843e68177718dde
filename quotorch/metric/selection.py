"""The search for a recipe, by cross-validation within the rows that it is given."""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quotorch._util.progress import Bar
from quotorch.evaluation._retrieval import first_misses, score_queries
from quotorch.metric.projection import Fitter, Projection, Recipe
from quotorch.metric.splits import some_rows, split
from quotorch.metric.whitening import column_statistics

USUAL_ITERATIONS = 25
_FIRST_ROWS = 12_000  # on which all the settings are searched
_SECOND_ROWS = 60_000  # on which larger data then tries the best few again
_ROWS_OF_ALL_FOLDS = 18_000  # small data gets up to four folds, as one would choose by luck
_CLEAR_GAIN = 0.01  # a step must lower the errors by this share
_LARGE_GAIN = 0.1
_LUCKY_QUERIES = 5  # errors that are added to each side, so that a ratio of very few decides nothing
_UNEVEN_COLUMNS = 3  # standardizing is tried if a column's spread is this many times another's
_SHRINKAGES = (0.3, 0.1, 0.03, 0.6, 0.9, 1.0)  # an earlier one wins a tie
# The refinement's settings, in the order in which they are searched, each with its rungs.
_LADDERS: dict[str, tuple[Any, ...]] = {
    "contrast": (0.0, 0.3, 1.0),
    "pull": (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0),
    "temperature": (0.01, 0.02, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.3),
    "normalize": (False, True),
    "shrinkage": (0.03, 0.1, 0.3, 0.6, 0.9),
}
_MOST_REFINEMENTS = 14
_MOST_RETRIALS = 5


@dataclass(frozen=True)
class Trial:
    """A recipe's scores on the folds."""

    recipe: Recipe
    rows: int  # how many were divided into the folds
    recall_at_1: float
    map_at_r: float
    misses: Tensor  # for each query, how often its first result was wrong

    def gain_over(self, other: "Trial") -> float:
        """The logarithm of the factor by which the errors are lower than the other's.

        A wrong first result counts twice, because MAP@R alone would buy tight classes with wrong nearest
        neighbours. But few queries decide it, so a fall in it counts only beyond its standard error.
        """
        changes, luck = self.misses - other.misses, _LUCKY_QUERIES / len(self.misses)
        change, noise = float(changes.mean()), float(changes.std()) / math.sqrt(len(changes))
        sure, before = change if change > 0 else min(change + noise, 0), float(other.misses.mean()) + luck
        return 2 * math.log(before / (before + sure)) + math.log(
            (1 - other.map_at_r + luck) / (1 - self.map_at_r + luck)
        )

    def as_dict(self) -> dict[str, Any]:
        return {
            **dataclasses.asdict(self.recipe),
            "rows": self.rows,
            "recall_at_1": self.recall_at_1,
            "map_at_r": self.map_at_r,
        }


OnTrial = Callable[[Trial, int, int], None]  # is told a trial, its number, and the most that there can be


@dataclass(frozen=True)
class Search:
    """What to fit to, and within which bounds.

    Attributes:
        x: The features, on the device that computes.
        codes: Each row's class, as a number, on the CPU.
        normalize: True or False fixes that setting, and None lets the search choose it.
    """

    x: Tensor
    codes: Tensor
    width: int
    unseen_classes: bool
    normalize: bool | None
    iterations: int
    seed: int
    progress: bool = False

    def fit(self, rows: Tensor, recipe: Recipe, label: str) -> Projection:
        """The map of these rows under a recipe. `label` names its progress bar."""
        shown = self.progress and recipe.pull is not None
        with Bar(total=self.iterations, desc=label, unit="step", disable=not shown) as bar:

            def count(_: object) -> None:
                bar.update()

            projection = self.fitter(rows).fit(recipe, count)
            bar.total = bar.n  # the solver may have converged sooner
        return projection

    def choose(self, rows: Tensor, on_trial: OnTrial | None = None) -> tuple[Recipe, list[Trial]]:
        """The best recipe for these rows, and every trial. Too few rows get a cautious recipe, untried."""
        some = some_rows(self.codes, rows, _FIRST_ROWS, self.seed)
        starts, trials = self._closed_forms(some), list[Trial]()
        large = len(rows) > 2 * _FIRST_ROWS
        most = len(starts) + _MOST_REFINEMENTS + _MOST_RETRIALS * large
        with Bar(total=most, desc="choosing", unit="trial", disable=not self.progress) as bar:

            def record(trial: Trial) -> None:
                trials.append(trial)
                bar.update()
                if on_trial is not None:
                    on_trial(trial, len(trials), most)

            contest = _CrossValidation(self, some, len(starts) + _MOST_REFINEMENTS, record)
            if not contest.folds:
                return Recipe(shrinkage=0.6, normalize=bool(self.normalize)), []
            best = functools.reduce(contest.better, starts)
            if self.iterations and contest.trials[best].map_at_r < 1:
                refined = self._refined(best, contest)
                best = contest.better(best, refined)
                if large:
                    contest = _CrossValidation(
                        self, some_rows(self.codes, rows, _SECOND_ROWS, self.seed), _MOST_RETRIALS, record
                    )
                    best = _sharpened(contest.better(refined, best), contest.better)
            bar.total = bar.n
        return best, trials

    def fitter(self, rows: Tensor) -> Fitter:
        return Fitter(self.x, self.codes, rows, width=self.width, seed=self.seed, iterations=self.iterations)

    def _closed_forms(self, rows: Tensor) -> list[Recipe]:
        spread = column_statistics(self.x, rows)[1]
        spread = spread[spread > 0]
        uneven = len(spread) > 0 and bool(spread.max() > _UNEVEN_COLUMNS * spread.min())
        lengths = (True, False) if self.normalize is None else (self.normalize,)
        return [Recipe(*one) for one in itertools.product((False, True)[: 1 + uneven], _SHRINKAGES, lengths)]

    def _refined(self, start: Recipe, contest: "_CrossValidation") -> Recipe:
        """Search the solver's settings one after another, from the best closed form."""
        best = dataclasses.replace(start, pull=0.1, contrast=0.3, shrinkage=min(start.shrinkage, 0.9))
        for name in _LADDERS:
            if name != "normalize" or self.normalize is None:
                best = _best_value_of(best, name, contest.better)
        return best


class _CrossValidation:
    """Compares recipes on the folds of some rows. After `budget` trials, every new recipe loses."""

    def __init__(self, search: Search, rows: Tensor, budget: int, record: Callable[[Trial], None]) -> None:
        self.x, self.codes, self.rows, self.budget, self.record = search.x, search.codes, rows, budget, record
        splits = [
            split(search.codes, rows, 0.25, by_classes=search.unseen_classes, seed=search.seed, fold=fold)
            for fold in range(min(4, max(1, _ROWS_OF_ALL_FOLDS // len(rows))))
        ]
        self.folds = [(one, search.fitter(one.fitted)) for one in splits if one is not None]
        self.trials: dict[Recipe, Trial] = {}

    def better(self, best: Recipe, other: Recipe) -> Recipe:
        old, new = self._trial_of(best), self._trial_of(other)
        return other if old and new and new.gain_over(old) > _needed_gain(old, new) else best

    def _trial_of(self, recipe: Recipe) -> Trial | None:
        if recipe not in self.trials and self.folds and len(self.trials) < self.budget:
            self.trials[recipe] = self._tried(recipe)
            self.record(self.trials[recipe])
        return self.trials.get(recipe)

    def _tried(self, recipe: Recipe) -> Trial:
        scores, misses = [], []
        for part, fitter in self.folds:
            project, codes = fitter.fit(recipe), self.codes[part.scored]
            embeddings = project(self.x[part.scored])
            scores.append(score_queries(embeddings, codes, 1).averaged([1]))
            misses.append(first_misses(embeddings, codes).double())
            if not part.by_classes:  # new samples will search the old ones too
                known = project(self.x[part.fitted]), self.codes[part.fitted]
                misses[-1] = (misses[-1] + first_misses(embeddings, codes, *known)) / 2
        recall = statistics.mean(one.recall[1] for one in scores)
        map_at_r = statistics.mean(one.map_at_r for one in scores)
        return Trial(recipe, len(self.rows), recall, map_at_r, torch.cat(misses))


def _needed_gain(old: Trial, new: Trial) -> float:
    """Two kinds of step have a cost that the folds don't show, and so must gain more."""
    if old.recipe.pull is None or new.recipe.pull is None:
        return _CLEAR_GAIN
    if new.recipe.pull > old.recipe.pull and new.map_at_r < old.map_at_r:
        return _LARGE_GAIN  # the last fit has more rows than a fold, and there this costs still more MAP@R
    if new.recipe.temperature > old.recipe.temperature:
        return _LARGE_GAIN  # it flattens each class, and so forgets what tells new classes apart
    return _CLEAR_GAIN


def _sharpened(best: Recipe, better: Callable[[Recipe, Recipe], Recipe]) -> Recipe:
    """Step down while that helps: larger data needs less regularization, and shows finer neighbourhoods."""
    if best.pull is None:
        return best
    for names in (("pull", "temperature"), ("temperature",), ("pull",)):
        lower = {
            name: _LADDERS[name][max(0, _LADDERS[name].index(getattr(best, name)) - 1)] for name in names
        }
        if (winner := better(best, dataclasses.replace(best, **lower))) != best:
            return _sharpened(winner, better)
    return best


def _best_value_of(best: Recipe, name: str, better: Callable[[Recipe, Recipe], Recipe]) -> Recipe:
    """Move one setting up its ladder for as long as that helps, or else down."""
    ladder = _LADDERS[name]
    place, first = ladder.index(getattr(best, name)), best
    for rungs in (ladder[place + 1 :], ladder[:place][::-1]):
        for value in rungs:
            best = better(best, dataclasses.replace(best, **{name: value}))
            if getattr(best, name) != value:
                break
        if best != first:
            break
    return best
