"""The error on MNIST's validation digits against the learning rate, for each head and optimizer."""

import statistics

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.reproduce.mnist import mnist

HEADS = {"plain": "plain", "quotient": "quotient", "Stiefel": "stiefel"}
_ADAPTIVE = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)
OPTIMIZERS = {
    "rSGD-M": ("sgd", (*_ADAPTIVE, 3.0, 10.0)),
    "Adam": ("adam", _ADAPTIVE),
    "RMSprop": ("rmsprop", _ADAPTIVE),
}
_SEEDS = 3
_THREE_DECADES = 7  # rates in a row


def errors(optimizer, head, record):
    """A list over the rates, for each seed."""
    kind, rates = OPTIMIZERS[optimizer]
    options = {"head": HEADS[head], "optimizer": kind, "epochs": 1, "split": "validation"}
    return [
        [record.scores(mnist, **options, lr=rate, seed=seed)["error"] for rate in rates]
        for seed in range(_SEEDS)
    ]


def over_best_decades(optimizer, head, record):
    """Each seed's mean error over the head's best three decades. One range for all would favour some head."""
    return [
        min(map(statistics.mean, sliding_window_view(by_rate, _THREE_DECADES)))
        for by_rate in errors(optimizer, head, record)
    ]


def save_chart(record, path):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, len(OPTIMIZERS), sharey=True)
    for axes, (optimizer, (_, rates)) in zip(panels, OPTIMIZERS.items(), strict=True):
        for head, marker in zip(HEADS, "os^", strict=True):
            by_rate = list(zip(*errors(optimizer, head, record), strict=True))
            axes.plot(rates, list(map(statistics.mean, by_rate)), marker=marker, markersize=4, label=head)
            axes.fill_between(rates, list(map(min, by_rate)), list(map(max, by_rate)), alpha=0.2)
        axes.set(title=optimizer, xscale="log", yscale="log", xlabel="learning rate")
        axes.set_yticks([5, 7, 10, 20, 50, 90])
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("1-NN error on MNIST, %  (90: diverged)")
    panels[-1].legend(frameon=False)
    figure.savefig(path, dpi=100)
