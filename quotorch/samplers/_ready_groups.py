"""Batches for graph consistency from groups that the user has made."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from quotorch._util.labels import encode_labels
from quotorch.samplers._base import SeededSampler
from quotorch.samplers._classes import Classes, ShuffledClasses


class ReadyGroupsSampler(SeededSampler):
    """Lays out a batch as `MatchedGroupsSampler` does, with each of its parts from one ready-made group.

    A class gives as many samples as all the batch's groups have of it, up to `samples_per_class`.
    """

    def __init__(
        self,
        labels: Sequence[str],
        group_of: Sequence[str],
        *,
        groups: int,
        classes_per_batch: int,
        samples_per_class: int,
        seed: int,
    ) -> None:
        classes, (codes,) = encode_labels(labels)
        names, (places,) = encode_labels(group_of)
        Classes(labels).require_count("classes_per_batch", classes_per_batch)
        if groups > len(names):
            raise ValueError(f"groups is {groups}, but the data has {len(names)}: lower it")
        self._cells = Classes(places * len(classes) + codes)
        self._counts = np.minimum(self._cells.sizes, samples_per_class).reshape(len(names), len(classes))
        self._shape = groups, classes_per_batch
        batches = math.ceil(len(labels) / (math.prod(self._shape) * self._counts.mean()))
        super().__init__(batches, seed=seed, rank=None, world_size=None)

    def _draw(self, random: np.random.Generator, count: int) -> Iterator[list[int]]:
        shuffled, cells = (
            ShuffledClasses(self._cells, random),
            np.arange(self._counts.size).reshape(self._counts.shape),
        )
        for _ in range(count):
            sides = zip(cells.shape, self._shape, strict=True)
            chosen = np.ix_(*(random.choice(total, some, replace=False) for total, some in sides))
            counts = self._counts[chosen].min(0)
            yield [
                row
                for group in cells[chosen]
                for cell, samples in zip(group, counts, strict=True)
                for row in shuffled.take(cell, samples)
            ]
