"""The validation score against the learning rate, for each data set, optimizer and head."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.reproduce.cub import cub
from benchmarks.reproduce.mnist import mnist
from benchmarks.reproduce.protocol import HEADS


@dataclass(frozen=True)
class Sweep:
    trial: Callable
    measure: str
    epochs: int
    sign: int  # −1 if lower is better


SWEEPS = {"MNIST error": Sweep(mnist, "error", 1, -1), "cub100 MAP@R": Sweep(cub, "map_at_r", 15, 1)}
_ADAPTIVE = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)
OPTIMIZERS = {
    "rSGD-M": ("sgd", (*_ADAPTIVE, 3.0, 10.0)),
    "Adam": ("adam", _ADAPTIVE),
    "RMSprop": ("rmsprop", _ADAPTIVE),
}
_SEEDS = 3
_THREE_DECADES = 7  # rates in a row


def scores(title, optimizer, head, record):
    """A list over the rates, for each seed."""
    sweep, (kind, rates) = SWEEPS[title], OPTIMIZERS[optimizer]
    options = {"head": HEADS[head], "optimizer": kind, "epochs": sweep.epochs, "split": "validation"}
    return [
        [record.scores(sweep.trial, **options, lr=rate, seed=seed)[sweep.measure] for rate in rates]
        for seed in range(_SEEDS)
    ]


def over_best_decades(title, optimizer, head, record):
    """Each seed's mean score over the head's best three decades. One range for all would favour some head."""
    best = max if SWEEPS[title].sign > 0 else min
    return [
        best(map(statistics.mean, sliding_window_view(by_rate, _THREE_DECADES)))
        for by_rate in scores(title, optimizer, head, record)
    ]


def save_chart(record, path):
    figure = Figure(figsize=(10, 6), layout="constrained")
    grid = figure.subplots(len(SWEEPS), len(OPTIMIZERS), sharex="col", sharey="row")
    for title, panels in zip(SWEEPS, grid, strict=True):
        for optimizer, axes in zip(OPTIMIZERS, panels, strict=True):
            _draw(axes, title, optimizer, record)
    errors, precisions = grid[:, 0]
    errors.set(ylabel="MNIST: 1-NN error, %  (90: diverged)", yscale="log", yticks=[5, 7, 10, 20, 50, 90])
    errors.yaxis.set_minor_formatter(NullFormatter())
    errors.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    precisions.set_ylabel("cub100: MAP@R, %  (higher is better)")
    grid[0, -1].legend(frameon=False)
    figure.supxlabel("learning rate")
    figure.savefig(path, dpi=100)


def _draw(axes, title, optimizer, record):
    rates = OPTIMIZERS[optimizer][1]
    for head, marker in zip(HEADS, "os^", strict=True):
        by_rate = list(zip(*scores(title, optimizer, head, record), strict=True))
        axes.plot(rates, list(map(statistics.mean, by_rate)), marker=marker, markersize=4, label=head)
        axes.fill_between(rates, list(map(min, by_rate)), list(map(max, by_rate)), alpha=0.2)
    axes.set(title=optimizer, xscale="log")
    axes.grid(alpha=0.3)
