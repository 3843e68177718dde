"""What every sampler shares: epochs drawn from a seed, divided among ranks, and a saved position."""

import math
import warnings
from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from quotorch._util.checks import check_count


class SeededSampler(torch.utils.data.Sampler[list[int]]):
    """All ranks draw the same sequence of batches from the seed and the epoch, and each takes its share."""

    _announced: int | None = None  # the epoch that a trainer has set since the last pass began

    def __init__(self, batches: int, *, seed: int, rank: int | None, world_size: int | None) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        check_count("world_size", world_size)
        if rank is None and world_size > 1 and not distributed:
            raise ValueError(
                f"world_size is {world_size} outside torch.distributed: give this process's rank"
            )
        if rank is None:
            rank = torch.distributed.get_rank() if world_size > 1 else 0
        check_count("rank", rank, least=0)
        check_count("seed", seed, least=0)
        if rank >= world_size:
            raise ValueError(f"rank is {rank}: it must be below world_size, which is {world_size}")
        self._seed, self._rank, self._world_size = int(seed), rank, world_size
        self._length = math.ceil(batches / world_size)
        self._epoch = 0
        self._given = 0  # batches of this epoch handed out so far
        self._resuming = False

    def _draw(self, random: np.random.Generator, count: int) -> Iterator[list[int]]:
        """One epoch's `count` batches, for all ranks together."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        if self._announced is not None and not self._resuming:
            self._given = 0
        elif self._given >= self._length or (self._given > 0 and not self._resuming):
            self._epoch, self._given = self._epoch + 1, 0
        self._resuming, self._announced = False, None
        epoch, start = self._epoch, self._given
        batches = self._batches(epoch, start)
        for place in range(start, self._length):
            if self._announced is not None and self._announced != epoch:
                warnings.warn(
                    f"the loader's workers fetched {place - start} batches of epoch {epoch} before the "
                    f"trainer set epoch {self._announced}. To resume with the batches of an unbroken run, "
                    "keep the sampler's state_dict in the checkpoint, or give num_workers=0",
                    stacklevel=1,
                )
                epoch = self._announced
                batches = self._batches(epoch, place)
            if epoch == self._epoch:
                self._given = place + 1
            yield next(batches)

    def _batches(self, epoch: int, start: int) -> Iterator[list[int]]:
        """This rank's batches of an epoch, from the place `start` on."""
        batches = self._draw(np.random.default_rng([self._seed, epoch]), len(self) * self._world_size)
        return islice(batches, start * self._world_size + self._rank, None, self._world_size)

    @property
    def sampler(self) -> SimpleNamespace:
        """Where Lightning and Accelerate look for a batch sampler's `set_epoch`."""
        return SimpleNamespace(set_epoch=self._announce)

    def _announce(self, epoch: int) -> None:
        """Lightning starts a loader's workers first, so its epoch also applies to a pass that has begun."""
        if epoch != self._epoch:
            self.set_epoch(epoch)
        self._announced = epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose which epoch the next pass gives. Without this call, each pass gives the next epoch.

        Args:
            epoch: The epoch's number, from 0.
        """
        check_count("epoch", epoch, least=0)
        if not (self._resuming and epoch == self._epoch):
            self._epoch, self._given = int(epoch), 0

    def state_dict(self) -> dict[str, Any]:
        """Save the position after the last batch that was handed out.

        A loader's workers fetch batches ahead of training, so with workers, save between epochs.

        Returns:
            The seed, the epoch, and the number of its batches so far.
        """
        return {"seed": self._seed, "epoch": self._epoch, "batches": self._given}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass resume from a saved position.

        Args:
            state: What `state_dict` returned.
        """
        self._seed, self._epoch, self._given = state["seed"], state["epoch"], state["batches"]
        self._resuming = True
