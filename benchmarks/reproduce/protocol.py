"""The rules: for each seed, each contender gets as many validation runs, and then one run on test data.

Every seed searches anew. Were there one search, its luck would pass for a difference between methods.
"""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

HEADS = {"plain": "plain", "quotient": "quotient", "Stiefel": "stiefel"}  # by their titles
_LADDER = [float(f"{digit}e{power}") for power in range(-6, 4) for digit in (1, 3)]


@dataclass(frozen=True)
class Knob:
    """A setting to search, from its usual value. Its rungs are half decades unless given."""

    start: float
    rungs: tuple[float, ...] = tuple(_LADDER)

    def beside(self, value):
        place = self.rungs.index(value)
        return [self.rungs[near] for near in (place - 1, place + 1) if 0 <= near < len(self.rungs)]


@dataclass(frozen=True)
class Study:
    """``contenders`` maps names to the trial's options, of which the `Knob`s are searched."""

    name: str
    trial: Callable
    measures: dict[str, str]  # keys of the trial's scores, and titles. The first one chooses and judges.
    contenders: dict[str, dict]
    budget: int  # validation runs for each contender and seed
    seeds: int
    options: dict = field(default_factory=dict)  # of every contender
    shortened: dict = field(default_factory=dict)  # options of the validation runs alone
    sign: int = 1  # −1 if lower is better


@dataclass(frozen=True)
class Outcome:
    chosen: list[dict]  # by seed
    validation: float | None  # the chosen settings' mean score, signed so that higher is better
    runs: list[dict]  # the test scores, by seed

    def of(self, measure):
        return [run[measure] for run in self.runs]


def search(knobs, budget, score):
    """Always try a neighbour of the best settings that still have an untried one."""
    tried = {}

    def untried():
        for point in sorted(tried, key=tried.get, reverse=True):
            for axis, knob in enumerate(knobs.values()):
                moves = ((*point[:axis], value, *point[axis + 1 :]) for value in knob.beside(point[axis]))
                yield from (move for move in moves if move not in tried)

    point = tuple(knob.start for knob in knobs.values())
    while point is not None and len(tried) < budget:
        tried[point] = score(dict(zip(knobs, point, strict=True)))
        point = next(untried(), None)
    return dict(zip(knobs, max(tried, key=tried.get), strict=True))


def outcome(study, contender, record):
    options = study.options | study.contenders[contender]
    knobs = {name: value for name, value in options.items() if isinstance(value, Knob)}
    run = functools.partial(record.scores, study.trial)
    if not knobs:  # nothing is trained, so nothing varies
        return Outcome([{}], None, [run(**options, split="test", seed=0)])

    def validation_score(seed, settings):
        scores = run(**options | study.shortened | settings, split="validation", seed=seed)
        return study.sign * scores[next(iter(study.measures))]

    seeds = range(study.seeds)
    chosen = [search(knobs, study.budget, functools.partial(validation_score, seed)) for seed in seeds]
    runs = [run(**options | chosen[seed], split="test", seed=1 + seed) for seed in seeds]
    return Outcome(chosen, statistics.mean(map(validation_score, seeds, chosen)), runs)


def or_if_diverged(**worst):
    """A run that diverges gets the scores of a guess."""

    def decorate(trial):
        @functools.wraps(trial)
        def guarded(*arguments, **options):
            try:
                return trial(*arguments, **options)
            except ValueError as error:
                if "diverged" not in str(error) and "NaN" not in str(error):
                    raise
                return worst

        return guarded

    return decorate
