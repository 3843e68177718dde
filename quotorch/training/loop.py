"""The one training loop."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from quotorch._torch.default_device import users_default_device
from quotorch._util.errors import UserError
from quotorch._util.progress import Bar
from quotorch.training.custom_loss import check_all_are_trained
from quotorch.training.methods.base import Criterion, Loss


class Batches(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Sequence[Tensor]]: ...


class TrainingWarning(UserWarning):
    """Training runs, but is not learning."""


class _CriterionModule(torch.nn.Module):
    """Registers a criterion's modules with torch, so that they are moved, trained and saved."""

    def __init__(self, criterion: Criterion) -> None:
        super().__init__()
        self.criterion = criterion
        for name, part in vars(criterion).items():
            if isinstance(part, torch.nn.Module):
                self.add_module(name, part)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return self.criterion(embeddings, labels)


class Objective(torch.nn.Module):
    """A model and its loss as one module. It takes a batch, and gives the loss and the embeddings."""

    def __init__(self, model: torch.nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self.loss = _CriterionModule(loss) if isinstance(loss, Criterion) else loss

    def forward(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.model(inputs)
        with users_default_device():  # the loss may be the user's
            return self.loss(embeddings, labels), embeddings


@dataclass(frozen=True)
class Epoch:
    number: int  # from 1
    loss: float
    seconds: float
    show: Callable[..., None]  # puts its keywords on the progress bar


def train_epochs(
    objective: torch.nn.Module,
    batches: Batches,
    optimizer: torch.optim.Optimizer,
    *,
    epochs: int,
    done: int = 0,
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
    scaler: torch.amp.GradScaler | None = None,
    label: str | None = None,
) -> Iterator[Epoch]:
    """Train from epoch `done` on, and yield after each epoch. The scheduler steps with each batch.

    `objective` is called as an `Objective` is. Without a `label` there is no progress bar.
    """
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    steps = len(batches)
    untrained_leaves: set[Tensor] = set()
    with Bar(
        total=epochs * steps, initial=done * steps, desc=label, disable=label is None, unit="step"
    ) as bar:
        for number in range(done + 1, epochs + 1):
            objective.train()
            started = time.perf_counter()
            losses: list[Tensor] = []
            for batch in batches:
                optimizer.zero_grad()
                loss, embeddings = objective(*batch)
                if not losses or (untrained_leaves and len(losses) == 1):
                    untrained_leaves = check_all_are_trained(loss, objective, untrained_leaves)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                if scheduler is not None:
                    scheduler.step()
                losses.append(loss.detach())
                bar.update()
            mean_loss = float(torch.stack(losses).float().mean())
            _check_health(number, mean_loss, embeddings.detach().float())
            show = functools.partial(bar.set_postfix, {"loss": f"{mean_loss:.4f}"}, refresh=False)
            show()
            yield Epoch(number, mean_loss, time.perf_counter() - started, show)


def _check_health(epoch: int, loss: float, embeddings: Tensor) -> None:
    if not math.isfinite(loss):
        raise UserError(f"training diverged in epoch {epoch}, with a loss of {loss}: lower the learning rate")
    spread = (embeddings - embeddings.mean(0)).norm()
    if spread <= 1e-4 * embeddings.norm():
        message = (
            "the embeddings have collapsed to one point: lower the learning rate, or mine easier triplets"
        )
        warnings.warn(message, TrainingWarning, stacklevel=1)
    elif loss == 0:
        message = "the loss was zero for a whole epoch: no batch had a positive pair, or every margin is met"
        warnings.warn(message, TrainingWarning, stacklevel=1)
