"""Where a job runs: its device, precision and loader workers, and the other processes under torchrun."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from quotorch._util.errors import UserError

Value = TypeVar("Value")
PRECISIONS = ("float32", "bfloat16", "float16")
# Before 3.11.10, a process can deadlock if it is forked while a native thread asks for the GIL, as gloo's
# do after a collective: https://github.com/python/cpython/issues/112275
_FORKS_BESIDE_GLOO = sys.version_info >= (3, 11, 10)


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: torch.dtype  # of the backbone
    workers: int
    progress: bool
    rank: int = 0
    ranks: int = 1

    def seed(self, seed: int) -> None:
        """Seed the CPU and this device. `torch.manual_seed` would reach every GPU of a larger program."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            state = torch.Generator(self.device).manual_seed(seed).get_state()
            torch.get_device_module(self.device).set_rng_state(state, self.device)

    def own_random_state(self) -> contextlib.AbstractContextManager[Any]:
        """Afterwards, the generators that `seed` reaches are as they were."""
        if self.device.type == "cpu":
            return torch.random.fork_rng(devices=[])
        return torch.random.fork_rng(devices=[self.device], device_type=self.device.type)

    def on_each(self, work: Callable[[], Value]) -> list[Value]:
        """Do the work in every process, and gather the results. A user's mistake in one stops them all."""
        if self.ranks == 1:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = UserError(str(error))
        outcomes: list[Any] = [None] * self.ranks
        distributed.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Do the work in the first process, which alone touches the run's folder, and share its result."""
        return self.on_each(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]


def choose_machine(
    device: str | None = None,
    precision: str | None = None,
    workers: int | None = None,
    *,
    progress: bool = True,
) -> Machine:
    chosen = _device(device)
    if precision is None:
        fast = chosen.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bfloat16" if fast else "float32"
    if precision not in PRECISIONS:
        raise UserError(f"unknown precision {precision!r}: choose one of {', '.join(PRECISIONS)}")
    if workers is None:
        # On a CPU, workers take cores from the network.
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        workers = min(8, cores - 1) if chosen.type != "cpu" else 0
    return Machine(chosen, getattr(torch, precision), max(workers, 0), progress)


def check_precision(precision: str | None, *, has_backbone: bool) -> None:
    if precision not in (None, "float32") and not has_backbone:
        raise UserError("--precision has no effect here: it needs images, as the rest is computed in float32")


def _device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"the device {name} is not available here: try --device cpu") from error
    return torch.device(name)


def _workers_among(ranks: int, machine: Machine) -> int:
    if _FORKS_BESIDE_GLOO or ranks == 1 or machine.device.type != "cpu" or not machine.workers:
        return machine.workers
    warnings.warn(
        "images are loaded without workers, which can hang among several processes on the CPU: "
        "to have them, use Python 3.11.10 or later",
        stacklevel=2,
    )
    return 0


@contextlib.contextmanager
def joining_ranks(machine: Machine) -> Iterator[Machine]:
    """Join the processes that torchrun started, unless the caller has."""
    ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if ours:
        # torch would import it later, and its default arguments would then hold the group for good.
        # gloo's threads would outlive the training, and could abort the process as Python exits.
        importlib.import_module("torch.distributed.nn.functional")
        if machine.device.type == "cuda":
            torch.cuda.set_device(machine.device)
        distributed.init_process_group("nccl" if machine.device.type == "cuda" else "gloo")
    try:
        if distributed.is_available() and distributed.is_initialized():
            rank, ranks = distributed.get_rank(), distributed.get_world_size()
            machine = Machine(
                machine.device,
                machine.precision,
                _workers_among(ranks, machine),
                machine.progress and rank == 0,
                rank,
                ranks,
            )
        yield machine
    finally:
        if ours:
            distributed.destroy_process_group()
