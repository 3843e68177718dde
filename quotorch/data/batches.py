"""Batches of images, streamed from disk."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from quotorch._machine import Machine
from quotorch.data.images import Preprocessing, redrawn

Request = tuple[list[int], Sequence[int]]  # a batch's rows, and the seed of its augmentation


class _Batches(Dataset[Tensor]):
    """A batch depends on its request alone, so neither workers nor a restart change it."""

    def __init__(self, paths: Sequence[str], preprocessing: Preprocessing, augment: str) -> None:
        self.paths, self.steps, self.augment = paths, preprocessing, augment

    def __getitem__(self, request: Request) -> Tensor:
        rows, seed = request
        random = np.random.default_rng(seed)
        images = (self.steps.open(self.paths[row]) for row in rows)
        if self.augment == "photo":
            return torch.stack([self.steps.photo(image, random) for image in images])
        batch = torch.stack([self.steps.centered(image) for image in images])
        return redrawn(batch.float(), random) if self.augment == "drawing" else batch


def image_batches(
    paths: Sequence[str],
    requests: Iterable[Request],
    preprocessing: Preprocessing,
    machine: Machine,
    *,
    augment: str = "none",
) -> Iterator[Tensor]:
    """The images of each request, on the device, with values from 0 to 1."""
    loader = DataLoader(
        _Batches(paths, preprocessing, augment),
        sampler=requests,
        batch_size=None,
        num_workers=machine.workers,
        pin_memory=machine.device.type == "cuda",
        generator=torch.Generator(),  # or the loader would draw from the global one
    )
    for batch in loader:
        yield batch.to(machine.device, non_blocking=True) / 255
