"""Samples a neat batch and a shuffled batch for each step (Xu et al., 2019)."""

import math
from collections.abc import Iterator

import numpy as np

from quotorch._util.checks import check_count
from quotorch._util.labels import Labels
from quotorch.samplers._balanced import ClassBalancedSampler
from quotorch.samplers._base import SeededSampler
from quotorch.samplers._classes import Classes


class TwoStreamSampler(SeededSampler):
    """A `batch_sampler` for `SpanningTreeLoss`: a neat batch, followed by a shuffled one of the same size.

    The neat batch is class-balanced, and the shuffled one has samples of any class. `.chunk(2)` splits them.
    No step holds a sample twice, so nothing is its own positive.

    Each epoch draws a pool of neat batches and a pool of shuffled ones, and cycles through both. The pools'
    lengths have no common factor, so a batch meets every batch of the other pool before it meets one again.

    Args:
        labels: An integer or a string for each sample.
        classes_per_batch: How many classes the neat batch has.
        samples_per_class: How many samples of each class it has.
        batches: The steps of an epoch, for all ranks together. The default is one pass over the neat pool.
        seed: The seed of the batches. All ranks must give the same one.
        rank: This process's rank. The default is that of `torch.distributed`, or else 0.
        world_size: How many processes share the batches. The default is that of `torch.distributed`, or else
            1.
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
        """Rows for each shuffled batch: twice as many as it needs.

        The spare ones replace samples that the neat batch has too.
        """
        pool: list[np.ndarray] = []
        window = np.arange(2 * self._size)
        while len(pool) < self._shuffled_length:
            order = random.permutation(self._samples)
            pool += [order.take(start + window, mode="wrap") for start in range(0, len(order), self._size)]
        return pool[: self._shuffled_length]
