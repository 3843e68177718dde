"""Batches of images, streamed from disk."""

import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from quotorch._torch.machine import Machine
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
    batches = _Batches(paths, preprocessing, augment)
    loader: Iterable[Tensor]
    if machine.workers and not _processes_fork():
        loader = _by_threads(batches, requests, machine.workers)
    else:
        loader = DataLoader(
            batches,
            sampler=requests,
            batch_size=None,
            num_workers=machine.workers,
            pin_memory=machine.device.type == "cuda",
            generator=torch.Generator(),  # or the loader would draw from the global one
        )
    for batch in loader:
        yield batch.to(machine.device, non_blocking=machine.device.type == "cuda") / 255


def _processes_fork() -> bool:
    """Elsewhere, each new process would import torch and run the user's script again, in every epoch."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork"


def _by_threads(batches: _Batches, requests: Iterable[Request], workers: int) -> Iterator[Tensor]:
    """Pillow lets other threads run while it decodes and resizes."""
    with ThreadPoolExecutor(workers) as pool:
        waiting: deque[Future[Tensor]] = deque()
        for request in requests:
            waiting.append(pool.submit(batches.__getitem__, request))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
