"""Few-shot episodes."""

from collections.abc import Iterator

import numpy as np

from quotorch._checks import check_count
from quotorch._labels import Labels
from quotorch.samplers._base import SeededSampler
from quotorch.samplers._classes import Classes


class EpisodeSampler(SeededSampler):
    """A ``batch_sampler`` of episodes: for each of ``ways`` classes, its shots and then its queries.

    ``.unflatten(0, (ways, shots + queries))`` gives a row a class. Episodes are independent, all
    classes are equally likely, and no episode holds a sample twice.

    Args:
        labels: an integer or a string for each sample.
        shots, queries: how many of each a class gives.
        episodes: the length of an epoch, for all ranks together.
        rank, world_size: this process's share. They default to those of `torch.distributed`.
    """

    def __init__(
        self,
        labels: Labels,
        *,
        ways: int = 5,
        shots: int = 1,
        queries: int = 5,
        episodes: int = 100,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_count("ways", ways, least=2)
        check_count("shots", shots)
        check_count("queries", queries)
        check_count("episodes", episodes)
        self._classes = Classes(labels)
        self._classes.require_count("ways", ways)
        remedy = f"lower shots ({shots}) or queries ({queries}), or drop the class"
        self._classes.require_size(shots + queries, remedy=remedy)
        self._ways, self._per_class = ways, shots + queries
        super().__init__(episodes, seed=seed, rank=rank, world_size=world_size)

    def _draw(self, random: np.random.Generator, count: int) -> Iterator[list[int]]:
        members = self._classes.members
        for _ in range(count):
            chosen = random.choice(len(members), self._ways, replace=False)
            rows = [random.choice(members[code], self._per_class, replace=False) for code in chosen]
            yield np.concatenate(rows).tolist()
