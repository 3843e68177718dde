"""`python -m benchmarks.learner.few_samples DATA`: how much luck decides, with 5 samples a class."""

import dataclasses
from pathlib import Path

import click
import numpy as np
import torch

import quotorch as qt
from benchmarks.learner.sets import SETS, problem

_SAMPLES, _SEEDS = 5, range(6)


@click.command()
@click.argument("folder", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.option("--name", type=click.Choice(list(SETS)), default="banking77", show_default=True)
@click.option("--draw", default=0, show_default=True, help="The seed that picks the rows.")
@click.option("--shuffle", is_flag=True, help="Each seed also puts the rows in another order.")
def main(folder, name, draw, shuffle):
    torch.set_num_threads(1)
    data, random = problem(folder, name), np.random.default_rng(draw)
    labels = data.train_labels
    rows = np.concatenate(
        [random.choice(np.flatnonzero(labels == one), _SAMPLES, False) for one in np.unique(labels)]
    )
    data = dataclasses.replace(data, train=data.train[rows], train_labels=labels[rows])
    print("raw features:", data.scores(np.asarray))
    for seed in _SEEDS:
        learner = qt.MetricLearner(unseen_classes=data.unseen_classes, random_state=seed)
        order = np.random.default_rng(seed).permutation(len(rows)) if shuffle else slice(None)
        learner.fit(data.train[order], data.train_labels[order])
        print(f"random_state {seed}:", data.scores(learner.transform), learner.settings_, flush=True)


if __name__ == "__main__":
    main()
