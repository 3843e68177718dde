"""One linear embedding of pixels, trained from the same PCA start as a plain layer and on both manifolds."""

from quotorch.demos.comparison import Recipe, Result, head_at, score, train_for
from quotorch.demos.data import Split
from quotorch.losses import NCALoss
from quotorch.nn import QuotientLinear
from quotorch.optim import RiemannianSGD
from quotorch.training.loop import Objective

# Each head's rate is its best on a held-out part of the training set: `python -m benchmarks.demo_rates`.
RECIPES = {
    "digits": Recipe(8, 30, 60, {"plain": 0.1, "quotient": 1.0, "stiefel": 0.1}),
    "mnist": Recipe(20, 100, 10, {"plain": 0.1, "quotient": 1.0, "stiefel": 0.1}),
}


def compare(data: Split, recipe: Recipe, *, seed: int = 0, progress: bool = True) -> dict[str, Result]:
    """Untrained PCA, and each head of the recipe."""
    start = QuotientLinear(data.train.shape[1], recipe.width).to(data.train.device).init_pca_(data.train)
    results = {"pca": score(start, data)}
    for name, rate in recipe.rates.items():
        head = head_at(start.weight, name)
        optimizer = RiemannianSGD(head.parameters(), lr=rate, momentum=0.9)
        objective, label = Objective(head, NCALoss()), name if progress else None
        results[name] = score(
            head, data, train_for(objective, optimizer, data, recipe, seed=seed, label=label)
        )
    return results
