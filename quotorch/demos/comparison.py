"""What the demos share: three last layers that start alike, and their scores."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quotorch.demos.data import Split
from quotorch.evaluation import knn_error
from quotorch.training.model import build_layer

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
    head = build_layer(kind, weight.shape[1], len(weight), metric=metric)
    head.weight.copy_(weight)
    return head


@torch.no_grad()
def score(embed: Callable[[Tensor], Tensor], data: Split, seconds: float = 0.0) -> Result:
    """Test images are classified by the training images."""
    train, test = (torch.cat([embed(part) for part in x.split(250)]) for x in (data.train, data.test))
    error = knn_error(test, data.test_labels, gallery=train, gallery_labels=data.train_labels)
    return Result(error, seconds, test)
