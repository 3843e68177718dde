"""`python -m benchmarks.learner DATA`: runs what the record lacks, on one thread, and prints the tables."""

import json
import time
from pathlib import Path

import click
import threadpoolctl
import torch

from benchmarks.learner import contenders
from benchmarks.learner.sets import SETS, problem
from benchmarks.reproduce.verdicts import Interval

SEEDS = range(3)
OURS = "MetricLearner"
_MEASURES = {"recall": "R@1", "map_at_r": "MAP@R", "error": "1-NN error"}


def _recorded(record):
    runs = map(json.loads, record.read_text(encoding="utf-8").splitlines()) if record.exists() else []
    return {(run["data"], run["contender"], run["seed"]): run for run in runs}


def _run(record, folder, name, contender, seed, fit, *arguments, **options):
    if (name, contender, seed) not in _recorded(record):
        data, started = problem(folder, name), time.process_time()
        fitted = fit(data, seed, *arguments, **options)
        run = {"data": name, "contender": contender, "seed": seed, "seconds": time.process_time() - started}
        run |= data.scores(getattr(fitted, "transform", fitted))
        run |= {"settings": fitted.settings_} if contender == OURS else {}
        with record.open("a", encoding="utf-8") as file:
            print(json.dumps(run), file=file)
    return _recorded(record)[name, contender, seed]


def _table(runs, name):
    ours = [runs[name, OURS, seed] for seed in SEEDS]
    measures = [key for key in _MEASURES if key in ours[0]]
    lines = [
        f"| {name} | {' | '.join(map(_MEASURES.get, measures))} | seconds |",
        "|---" + "|--:" * (len(measures) + 1) + "|",
    ]
    for contender in [*contenders.PEERS, OURS, *contenders.ABLATIONS]:
        own = [runs[name, contender, seed] for seed in SEEDS if (name, contender, seed) in runs]
        cells = [
            f"{Interval.of([run[key] for run in own]):.{2 if key == 'error' else 1}f}" for key in measures
        ]
        seconds = f"{sum(run['seconds'] for run in own) / len(own):.0f}"
        if contender in contenders.ABLATIONS:
            contender, seconds = f"… with {contender}", ""
        lines.append(
            f"| {f'**{OURS}**' if contender == OURS else contender} | {' | '.join(cells)} | {seconds} |"
        )
    return "\n".join(lines)


@click.command()
@click.argument("folder", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--only", type=click.Choice(list(SETS)), multiple=True, help="One data set; repeat it for more."
)
@click.option(
    "--record", type=Path, default=Path(__file__).parent / "results.jsonl", help="The finished runs."
)
def main(folder, only, record):
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    for name in only or SETS:
        for seed in SEEDS:
            _run(record, folder, name, OURS, seed, contenders.learner)
    for name in only or SETS:
        for seed in SEEDS:
            settings = _recorded(record)[name, OURS, seed]["settings"]
            for contender, changes in contenders.ABLATIONS.items():
                _run(record, folder, name, contender, seed, contenders.ablated, settings, **changes)
            for contender, (fit, is_random) in contenders.PEERS.items():
                _run(record, folder, name, contender, seed * is_random, fit)
        print(_table(_recorded(record), name), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
