"""Batches of m classes × k samples."""

import heapq
import math
from collections.abc import Iterator

import numpy as np

from quotorch._util.checks import check_count
from quotorch._util.labels import Labels
from quotorch.samplers._base import SeededSampler
from quotorch.samplers._classes import Classes, ShuffledClasses


class ClassBalancedSampler(SeededSampler):
    """A `batch_sampler` whose batches hold equally many samples of each of several classes.

    An epoch shows every sample, unless a class is so large that being in every batch is not enough. No batch
    holds a sample twice, so nothing is its own positive.

    Args:
        labels: An integer or a string for each sample.
        classes_per_batch: How many classes a batch has.
        samples_per_class: How many samples of each class it has.
        allow_small: Let a class with too few samples give all that it has, which shortens that batch.
            Otherwise such a class is an error.
        seed: The seed of the batches. All ranks must give the same one.
        rank: This process's rank. The default is that of `torch.distributed`, or else 0.
        world_size: How many processes share the batches. The default is that of `torch.distributed`, or else
            1.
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
        # How many batches it takes to show each class.
        self._turns = -(-self._classes.sizes // samples_per_class)
        batches = math.ceil(self._turns.sum() / classes_per_batch)
        super().__init__(batches, seed=seed, rank=rank, world_size=world_size)

    def _draw(self, random: np.random.Generator, count: int) -> Iterator[list[int]]:
        shuffled = ShuffledClasses(self._classes, random)
        for chosen in _classes_of_batches(self._turns, count, self._classes_per_batch, random):
            yield [index for code in chosen for index in shuffled.take(code, self._samples_per_class)]


def _classes_of_batches(
    turns: np.ndarray, batches: int, per_batch: int, random: np.random.Generator
) -> Iterator[list[int]]:
    """Draw classes in proportion to the batches that they are still owed.

    Each class waits an exponential time at that rate, and the earliest are taken. Such a wait has no memory,
    so only the classes that were taken need a new one. A class that is owed nothing only fills gaps.
    """
    owed, now = np.minimum(turns, batches), 0.0
    largest_first = np.argsort(-owed)
    owed_at_least = np.bincount(owed, minlength=batches + 1)[::-1].cumsum()[::-1]

    def waits(codes: np.ndarray) -> list[tuple[float, int]]:
        times = now + random.exponential(size=len(codes)) / np.maximum(owed[codes], 1e-100)
        return list(zip(times.tolist(), codes.tolist(), strict=True))

    queue = sorted(waits(largest_first))
    for left in range(batches, 0, -1):
        large = largest_first[: owed_at_least[left]]
        chosen = set(large[owed[large] >= left].tolist())  # these need every batch that is left
        while len(chosen) < per_batch:
            now, code = heapq.heappop(queue)
            chosen.add(code)
        codes = np.array(sorted(chosen))
        owed[codes] -= 1
        for wait in waits(codes[owed[codes] < left - 1]):
            heapq.heappush(queue, wait)
        yield codes.tolist()
