"""Few-shot episodes."""

from collections.abc import Iterator

import numpy as np

from quotorch._util.checks import check_count
from quotorch._util.labels import Labels
from quotorch.samplers._base import SeededSampler
from quotorch.samplers._classes import Classes


class EpisodeSampler(SeededSampler):
    """A `batch_sampler` of few-shot episodes. Each lists a class's shots, its queries, then the next class.

    So `.unflatten(0, (ways, shots + queries))` gives one row for each class. Episodes are independent, all
    classes are equally likely, and no episode holds a sample twice.

    Args:
        labels: An integer or a string for each sample.
        ways: How many classes an episode has.
        shots: How many support samples each class gives.
        queries: How many queries each class gives.
        episodes: The length of an epoch, for all ranks together.
        seed: The seed of the batches. All ranks must give the same one.
        rank: This process's rank. The default is that of `torch.distributed`, or else 0.
        world_size: How many processes share the batches. The default is that of `torch.distributed`, or else
            1.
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
