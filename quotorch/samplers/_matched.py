"""Groups that hold the same classes in the same order, for graph consistency."""

from collections.abc import Iterator

import numpy as np

from quotorch._util.checks import check_count
from quotorch._util.labels import Labels
from quotorch.samplers._balanced import ClassBalancedSampler
from quotorch.samplers._classes import Classes


class MatchedGroupsSampler(ClassBalancedSampler):
    """A `batch_sampler` for graph consistency: groups with the same labels in the same order.

    The groups follow one another in a batch, so `.unflatten(0, (groups, -1))` splits it. No sample is in a
    batch twice. An epoch shows every sample, as far as class balance allows.

    Args:
        labels: An integer or a string for each sample.
        groups: How many groups a batch has.
        classes_per_batch: How many classes a batch has. Every group has all of them.
        samples_per_class: How many samples of each class one group has.
        seed: The seed of the batches. All ranks must give the same one.
        rank: This process's rank. The default is that of `torch.distributed`, or else 0.
        world_size: How many processes share the batches. The default is that of `torch.distributed`, or else
            1.
    """

    def __init__(
        self,
        labels: Labels,
        *,
        groups: int = 2,
        classes_per_batch: int = 5,
        samples_per_class: int = 6,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_count("groups", groups, least=2)
        check_count("samples_per_class", samples_per_class)
        remedy = f"lower groups ({groups}) or samples_per_class ({samples_per_class}), or drop the class"
        Classes(labels).require_size(groups * samples_per_class, remedy=remedy)
        super().__init__(
            labels,
            classes_per_batch=classes_per_batch,
            samples_per_class=groups * samples_per_class,
            seed=seed,
            rank=rank,
            world_size=world_size,
        )
        self._by_class = (classes_per_batch, groups, samples_per_class)

    def _draw(self, random: np.random.Generator, count: int) -> Iterator[list[int]]:
        for batch in super()._draw(random, count):
            yield np.reshape(batch, self._by_class).swapaxes(0, 1).ravel().tolist()
