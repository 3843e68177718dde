"""A neat batch and a shuffled batch a step (Xu et al., 2019)."""

import math
from collections.abc import Iterator

import numpy as np

from quotorch._checks import check_count
from quotorch._labels import Labels
from quotorch.samplers._balanced import ClassBalancedSampler
from quotorch.samplers._base import SeededSampler
from quotorch.samplers._classes import Classes


class TwoStreamSampler(SeededSampler):
    """A ``batch_sampler``: m classes × k samples, then m·k samples of any class. ``.chunk(2)`` splits them.

    Each epoch draws a pool of neat batches and a pool of shuffled ones, and cycles through both.
    The pools' lengths have no common factor, so a batch that recurs meets every batch of the other
    pool before any a second time. No step holds a sample twice, so nothing is its own positive.

    Args:
        labels: an integer or a string for each sample.
        batches: the steps of an epoch, for all ranks together. By default, the neat pool once.
        rank, world_size: this process's share. They default to those of `torch.distributed`.
    """

    def __init__(
        self,
        labels: Labels,
        *,
        classes_per_batch: int = 12,
        samples_per_class: int = 5,
        batches: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_count("samples_per_class", samples_per_class)
        Classes(labels).require_size(samples_per_class, remedy="lower samples_per_class, or drop the class")
        self._neat = ClassBalancedSampler(
            labels, classes_per_batch=classes_per_batch, samples_per_class=samples_per_class, world_size=1
        )
        self._samples, self._size = len(labels), classes_per_batch * samples_per_class
        if self._samples < 2 * self._size:
            raise ValueError(
                f"two streams of {self._size} need {2 * self._size} samples, but there are {self._samples}: "
                "lower classes_per_batch or samples_per_class"
            )
        self._shuffled_length = math.ceil(self._samples / self._size)
        while math.gcd(self._shuffled_length, len(self._neat)) > 1:
            self._shuffled_length += 1
        if batches is None:
            batches = len(self._neat)
        check_count("batches", batches)
        super().__init__(batches, seed=seed, rank=rank, world_size=world_size)

    def _draw(self, random: np.random.Generator, count: int) -> Iterator[list[int]]:
        neat_pool = list(self._neat._draw(random, len(self._neat)))
        shuffled_pool = self._shuffled_pool(random)
        for step in range(count):
            neat = neat_pool[step % len(neat_pool)]
            candidates = shuffled_pool[step % len(shuffled_pool)]
            yield neat + candidates[~np.isin(candidates, neat)][: self._size].tolist()

    def _shuffled_pool(self, random: np.random.Generator) -> list[np.ndarray]:
        """Each batch, followed by as many stand-ins for the samples that its neat batch holds too."""
        pool: list[np.ndarray] = []
        window = np.arange(2 * self._size)
        while len(pool) < self._shuffled_length:
            order = random.permutation(self._samples)
            pool += [order.take(start + window, mode="wrap") for start in range(0, len(order), self._size)]
        return pool[: self._shuffled_length]
