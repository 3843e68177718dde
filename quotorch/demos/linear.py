"""One linear embedding of pixels, trained from the same PCA start as a plain layer and on both manifolds."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from quotorch.demos.comparison import Recipe, Result, head_at, score
from quotorch.demos.data import Split
from quotorch.losses import NCALoss
from quotorch.nn import QuotientLinear
from quotorch.optim import RiemannianSGD
from quotorch.samplers import ClassBalancedSampler
from quotorch.training.loop import Objective, train_epochs

# Each head's rate is its best on a held-out part of the training set: `python -m benchmarks.demo_rates`.
RECIPES = {
    "digits": Recipe(8, 30, 60, {"plain": 0.1, "quotient": 1.0, "stiefel": 0.1}),
    "mnist": Recipe(20, 100, 10, {"plain": 0.1, "quotient": 1.0, "stiefel": 0.1}),
}


def compare(data: Split, recipe: Recipe, *, seed: int = 0, progress: bool = True) -> dict[str, Result]:
    """Untrained PCA, and each head of the recipe."""
    start = QuotientLinear(data.train.shape[1], recipe.width).init_pca_(data.train)
    results = {"pca": score(start, data)}
    for name, rate in recipe.rates.items():
        head = head_at(start.weight, name)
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
        results[name] = score(head, data, sum(epoch.seconds for epoch in epochs))
    return results
