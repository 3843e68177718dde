"""`python -m benchmarks.learner.growth ROWS`: the time and the memory of one fit, on one thread."""

import resource
import sys
import time

import click
import numpy as np
import torch

import quotorch as qt

_CLASSES, _COLUMNS, _WIDTH = 1000, 128, 32


def _peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


@click.command()
@click.argument("rows", type=int)
def main(rows):
    torch.set_num_threads(1)
    random, learner = np.random.default_rng(0), qt.MetricLearner(_WIDTH)
    labels, centers = random.integers(_CLASSES, size=rows), random.normal(size=(_CLASSES, 16))
    features = random.standard_normal((rows, _COLUMNS), dtype=np.float32)
    for column, center in enumerate(centers.T):  # the classes differ in 16 quiet columns
        features[:, column] = 0.3 * features[:, column] + 0.5 * center[labels]
    before, started = _peak_megabytes(), time.process_time()
    learner.fit(features, labels)
    seconds, extra = time.process_time() - started, _peak_megabytes() - before
    print(f"{rows:,} rows, {features.nbytes / 1e6:,.0f} MB: {seconds:.0f} s, and {extra:,.0f} MB more")
    print(learner.report())


if __name__ == "__main__":
    main()
