"""`python -m benchmarks.learner.growth ROWS`: the time and the memory of one fit, on one thread."""

import resource
import sys
import time

import click
import numpy as np
import threadpoolctl
import torch

import quotorch as qt

_CLASSES, _COLUMNS, _WIDTH, _PAIR_COLUMNS = 1000, 128, 32, 384


def _peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def _classes(rows, random):
    labels, centers = random.integers(_CLASSES, size=rows), random.normal(size=(_CLASSES, 16))
    features = random.standard_normal((rows, _COLUMNS), dtype=np.float32)
    for column, center in enumerate(centers.T):  # the classes differ in 16 quiet columns
        features[:, column] = 0.3 * features[:, column] + 0.5 * center[labels]
    return qt.MetricLearner(_WIDTH).fit, features, labels


def _pairs(rows, random):
    """A tenth of the documents have a query, which is noisier in some columns than in others."""
    documents = random.standard_normal((rows, _PAIR_COLUMNS), dtype=np.float32)
    queries = random.standard_normal((rows // 10, _PAIR_COLUMNS), dtype=np.float32)
    queries *= np.geomspace(1.5, 8, _PAIR_COLUMNS, dtype=np.float32)
    queries += documents[: len(queries)]
    return qt.MetricLearner().fit_pairs, queries, documents


@click.command()
@click.argument("rows", type=int)
@click.option("--pairs", is_flag=True, help="Time `fit_pairs` on ROWS documents, and a tenth as many pairs.")
def main(rows, pairs):
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    fit, *data = (_pairs if pairs else _classes)(rows, np.random.default_rng(0))
    before, started = _peak_megabytes(), time.process_time()
    learner = fit(*data)
    seconds, extra = time.process_time() - started, _peak_megabytes() - before
    size = sum(one.nbytes for one in data if one.ndim == 2) / 1e6
    print(f"{rows:,} rows, {size:,.0f} MB: {seconds:.0f} s, and {extra:,.0f} MB more")
    print(learner.report())


if __name__ == "__main__":
    main()
