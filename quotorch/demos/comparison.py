"""What the demos share: three last layers that start alike, and their scores."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from quotorch.demos.data import Split
from quotorch.evaluation import knn_error
from quotorch.models.embedder import build_layer
from quotorch.samplers import ClassBalancedSampler
from quotorch.training.loop import train_epochs

HEADS = ("plain", "quotient", "stiefel")


@dataclass(frozen=True)
class Recipe:
    width: int
    samples_per_class: int
    epochs: int
    rates: dict[str, float]


@dataclass(frozen=True)
class Result:
    knn_error: float
    seconds: float
    test_embeddings: Tensor


@torch.no_grad()
def head_at(weight: Tensor, kind: str, *, metric: str | None = None) -> torch.nn.Linear:
    head = build_layer(kind, weight.shape[1], len(weight), metric=metric).to(weight.device)
    head.weight.copy_(weight)
    return head


def train_for(
    objective: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    data: Split,
    recipe: Recipe,
    *,
    seed: int,
    label: str | None,
) -> float:
    """Train on class-balanced batches under a cosine schedule, and return the seconds that it took."""
    sampler = ClassBalancedSampler(
        data.train_labels,
        classes_per_batch=min(10, len(data.train_labels.unique())),
        samples_per_class=recipe.samples_per_class,
        allow_small=True,
        seed=seed,
    )
    batches = DataLoader(TensorDataset(data.train, data.train_labels), sampler=sampler, batch_size=None)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs * len(batches))
    epochs = train_epochs(
        objective, batches, optimizer, epochs=recipe.epochs, scheduler=scheduler, label=label and f"{label:8}"
    )
    return sum(epoch.seconds for epoch in epochs)


@torch.no_grad()
def score(embed: Callable[[Tensor], Tensor], data: Split, seconds: float = 0.0) -> Result:
    """Each test image gets the label of its nearest training image."""
    train, test = (torch.cat([embed(part) for part in x.split(250)]) for x in (data.train, data.test))
    error = knn_error(test, data.test_labels, gallery=train, gallery_labels=data.train_labels)
    return Result(error, seconds, test.cpu())
