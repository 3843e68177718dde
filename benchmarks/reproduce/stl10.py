"""The STL-10 demo's net and recipe, with a search for each head's rate and several seeds."""

import dataclasses
import functools

from benchmarks.reproduce.protocol import HEADS, Knob, Study, or_if_diverged
from quotorch.demos import convolutional
from quotorch.demos import stl10 as reading
from quotorch.demos.data import Split

_whole = functools.lru_cache(1)(reading.stl10)


@or_if_diverged(accuracy=10.0)
def stl10(folder, *, split, seed, head, lr, epochs):
    parts = _whole(folder)
    if split == "validation":
        parts = Split.holding_out(parts.train, parts.train_labels, 1 / 5)
    recipe = dataclasses.replace(convolutional.RECIPE, epochs=epochs, rates={head: lr})
    result = convolutional.trained(parts, recipe, head, seed=seed, progress=False)
    return {"accuracy": 100 * (1 - result.knn_error)}


STL10 = Study(
    "stl10",
    stl10,
    {"accuracy": "1-NN accuracy"},
    {title: {"head": head} for title, head in HEADS.items()},
    budget=5,
    seeds=3,
    options={"epochs": 30, "lr": Knob(0.003)},
    shortened={"epochs": 10},
)
