"""Thomson's problem: 24 charges on a sphere repel each other, and settle as a snub cube."""

import quotorch as qt
import geoopt
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle


def problem(charges=24):
    i, j = torch.triu_indices(charges, charges, 1)
    start = qt.manifolds.Oblique().random(charges, 3, dtype=torch.float64)
    return lambda X: (1 / (X[i] - X[j]).norm(dim=1)).sum(), start


if __name__ == "__main__":
    torch.manual_seed(0)
    cost, start = problem()
    X = geoopt.ManifoldParameter(start)
    result = qt.optim.minimize(lambda: cost(X), X)
    print(result)
    assert result.converged
    assert abs(result.value - 223.347074) < 1e-6  # the least energy that is known

    points, figure = X.detach().numpy(), Figure(figsize=(3, 3))
    axes = figure.add_axes((0, 0, 1, 1), aspect="equal", frameon=False, xticks=[], yticks=[])
    axes.add_patch(Circle((0, 0), 1, color="aliceblue"))
    for a, b in (torch.cdist(X, X) < 0.9).triu(1).nonzero().tolist():  # the neighbours
        axes.plot(*points[[a, b], :2].T, color="C0", alpha=0.55 + 0.45 * points[[a, b], 2].mean())
    axes.scatter(*points[:, :2].T, s=50 + 35 * points[:, 2], color="C0", alpha=0.6 + 0.4 * points[:, 2])
    figure.savefig("packing.png")
