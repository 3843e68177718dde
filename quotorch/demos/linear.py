"""One linear embedding of pixels, trained from the same PCA start as a plain layer and on both manifolds."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from quotorch.demos.data import Split
from quotorch.evaluation import knn_error
from quotorch.losses import NCALoss
from quotorch.nn import QuotientLinear, StiefelLinear
from quotorch.optim import RiemannianSGD
from quotorch.samplers import ClassBalancedSampler
from quotorch.training.loop import Objective, train_epochs

HEADS = ("plain", "quotient", "stiefel")


@dataclass(frozen=True)
class Recipe:
    width: int
    samples_per_class: int
    epochs: int
    rates: dict[str, float]


# Each head's rate is its best on a held-out part of the training set: `python -m benchmarks.demo_rates`.
RECIPES = {
    "digits": Recipe(8, 30, 60, {"plain": 0.1, "quotient": 1.0, "stiefel": 0.1}),
    "mnist": Recipe(20, 100, 10, {"plain": 0.1, "quotient": 0.1, "stiefel": 0.1}),
}


@dataclass(frozen=True)
class Result:
    knn_error: float
    seconds: float
    test_embeddings: Tensor


def compare(data: Split, recipe: Recipe, *, seed: int = 0, progress: bool = True) -> dict[str, Result]:
    """Untrained PCA, and each head of the recipe. Test digits are classified by the training digits."""
    start = QuotientLinear(data.train.shape[1], recipe.width).init_pca_(data.train)
    results = {"pca": _score(start, data, 0.0)}
    for name, rate in recipe.rates.items():
        head = _head(name, start.weight)
        sampler = ClassBalancedSampler(
            data.train_labels, classes_per_batch=10, samples_per_class=recipe.samples_per_class, seed=seed
        )
        batches = DataLoader(TensorDataset(data.train, data.train_labels), sampler=sampler, batch_size=None)
        optimizer = RiemannianSGD(head.parameters(), lr=rate, momentum=0.9)
        epochs = train_epochs(
            Objective(head, NCALoss()),
            batches,
            optimizer,
            epochs=recipe.epochs,
            scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs * len(batches)),
            label=f"{name:8}" if progress else None,
        )
        seconds = sum(epoch.seconds for epoch in epochs)
        results[name] = _score(head, data, seconds)
    return results


def _head(name: str, weight: Tensor) -> torch.nn.Linear:
    width, features = weight.shape
    if name == "plain":
        head = torch.nn.Linear(features, width, bias=False)
    else:
        head = (QuotientLinear if name == "quotient" else StiefelLinear)(features, width)
    with torch.no_grad():
        head.weight.copy_(weight)
    return head


@torch.no_grad()
def _score(head: torch.nn.Module, data: Split, seconds: float) -> Result:
    test = head(data.test)
    error = knn_error(test, data.test_labels, gallery=head(data.train), gallery_labels=data.train_labels)
    return Result(error, seconds, test)
