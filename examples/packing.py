"""Thomson's problem: 24 charges on a sphere repel each other, and settle as a snub cube."""

import quotorch as qt
import geoopt
import torch
from matplotlib.figure import Figure
from scipy.spatial import ConvexHull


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
    axes = figure.add_axes((0, 0, 1, 1), projection="3d")
    axes.plot_trisurf(
        *points.T, triangles=ConvexHull(points).simplices, color="lightsteelblue", edgecolor="k"
    )
    axes.set_box_aspect((1, 1, 1), zoom=1.4)
    axes.set_axis_off()
    figure.savefig("packing.png")
