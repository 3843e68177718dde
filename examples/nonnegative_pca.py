"""Nonnegative PCA: the unit vector x ≥ 0 of largest variance finds a faint signal that PCA half misses."""

import quotorch as qt
import geoopt
import torch
from matplotlib.figure import Figure

torch.manual_seed(0)
n = 100
signal = (-((torch.arange(n, dtype=torch.float64) - 40) / 5).square()).exp()
signal, noise = signal / signal.norm(), torch.randn(n, n, dtype=torch.float64)
A = 1.4 * signal.outer(signal) + (noise + noise.T) / (2 * n) ** 0.5

x = geoopt.ManifoldParameter(torch.ones(1, n, dtype=torch.float64), manifold=qt.manifolds.Oblique())
result = qt.optim.minimize(lambda: -(x @ A * x).sum(), x, inequalities=lambda: -x)
print(result)
pca = torch.linalg.eigh(A).eigenvectors[:, -1]
assert result.converged
assert result.violation < 1e-8
assert x[0] @ signal > (pca @ signal).abs()

figure = Figure(figsize=(4.5, 3), layout="constrained")
axes = figure.subplots(subplot_kw={"xlabel": "entry"})
axes.plot(pca * (pca @ signal).sign(), color="C1", linewidth=0.8, label="PCA")
axes.plot(x.detach()[0], color="C0", label="nonnegative")
axes.plot(signal, "k--", label="the signal")
axes.legend(frameon=False)
figure.savefig("nonnegative_pca.png")
