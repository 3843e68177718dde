"""Batches of m classes × k samples."""

import math
from collections.abc import Iterator

import numpy as np

from quotorch._checks import check_count
from quotorch._labels import Labels
from quotorch.samplers._base import SeededSampler
from quotorch.samplers._classes import Classes, Decks


class ClassBalancedSampler(SeededSampler):
    """A ``batch_sampler`` whose batches hold ``samples_per_class`` samples of each of several classes.

    An epoch shows every sample, unless a class is too large to fit even by being in every batch.
    No batch holds a sample twice, so nothing is its own positive.

    Args:
        labels: an integer or a string for each sample.
        allow_small: let a class with too few samples give all it has, which shortens that batch.
            Otherwise such a class is refused by name.
        rank, world_size: this process's share. They default to those of `torch.distributed`.
    """

    def __init__(
        self,
        labels: Labels,
        *,
        classes_per_batch: int = 16,
        samples_per_class: int = 4,
        allow_small: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_count("classes_per_batch", classes_per_batch)
        check_count("samples_per_class", samples_per_class)
        self._classes = Classes(labels)
        self._classes.require_count("classes_per_batch", classes_per_batch)
        if not allow_small:
            remedy = "lower samples_per_class, drop the class, or pass allow_small=True"
            self._classes.require_size(samples_per_class, remedy=remedy)
        self._classes_per_batch = classes_per_batch
        self._samples_per_class = samples_per_class
        self._turns = -(-self._classes.sizes // samples_per_class)  # the batches that show a whole class
        batches = math.ceil(self._turns.sum() / classes_per_batch)
        super().__init__(batches, seed=seed, rank=rank, world_size=world_size)

    def _draw(self, random: np.random.Generator, count: int) -> Iterator[list[int]]:
        decks = Decks(self._classes, random)
        owed = np.minimum(self._turns, count)
        for batches_left in range(count, 0, -1):
            # A race of exponential clocks draws classes in proportion to the turns they are owed.
            # One that needs every batch left must win; one that is owed nothing only fills gaps.
            clocks = random.exponential(size=len(owed)) / np.maximum(owed, 1e-100)
            clocks[owed >= batches_left] *= -1
            chosen = np.argpartition(clocks, self._classes_per_batch - 1)[: self._classes_per_batch]
            owed[chosen] -= 1
            yield [index for code in np.sort(chosen) for index in decks.deal(code, self._samples_per_class)]
