"""A line through data with outliers. Summing distances, and not their squares, lets it pass them by."""

import quotorch as qt
import geoopt
import torch
from matplotlib.figure import Figure

torch.manual_seed(0)
direction, lines = torch.tensor([[0.8], [0.6]], dtype=torch.float64), qt.manifolds.Grassmann()
inliers = torch.randn(200, 1, dtype=torch.float64) @ direction.T + 0.05 * torch.randn(200, 2)
data = torch.cat([inliers, torch.tensor([-1.0, 3.0]) + 0.4 * torch.randn(20, 2)])

pca = torch.linalg.svd(data).Vh[:1].T
U = geoopt.ManifoldParameter(pca.clone(), manifold=lines)
# The small constant smooths the kink that a distance has at zero.
result = qt.optim.minimize(lambda: ((data - data @ U @ U.T).square().sum(1) + 1e-4).sqrt().sum(), U)
print(result)
assert result.converged
assert lines.dist(U, direction) < 0.02 < 0.3 < lines.dist(pca, direction)

figure = Figure(figsize=(4.5, 3), layout="constrained")
axes = figure.subplots(subplot_kw={"aspect": "equal"})
axes.scatter(*data.T, s=6, color="grey")
for color, name, line in (("C1", "PCA", pca), ("C0", "robust", U.detach())):
    axes.axline((0, 0), line[:, 0].tolist(), color=color, label=name)
axes.legend(frameon=False)
figure.savefig("robust_pca.png")
