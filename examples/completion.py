"""Complete an ill-conditioned matrix from a third of its entries, adding one rank at a time."""

import quotorch as qt
import geoopt
import torch

torch.manual_seed(0)
m, n, rank = 150, 120, 4
U, V = (qt.manifolds.Stiefel().random(size, rank, dtype=torch.float64) for size in (m, n))
truth, seen = U * torch.logspace(0, -3, rank) @ V.T, torch.rand(m, n) < 1 / 3
manifold = qt.manifolds.FixedRank(rows=m)


def residual(X):
    L, R = manifold.factors(X)
    return (truth - L @ R.T) * seen


X = torch.zeros(m + n, 0, dtype=torch.float64)
for _ in range(rank):
    u, s, vh = torch.linalg.svd(residual(X.detach()))  # the new column follows the leading singular vectors
    column = torch.cat([u[:, :1], vh[:1].T]) * s[0].sqrt()
    X = geoopt.ManifoldParameter(torch.cat([X.detach(), column], 1), manifold=manifold)
    result = qt.optim.minimize(lambda X=X: residual(X).square().sum(), X)
    print(f"rank {X.shape[1]}: a cost of {result.value:.1e} after {result.iterations} iterations")

L, R = manifold.factors(X)
assert result.converged
assert (L @ R.T - truth).norm() < 1e-7  # the unseen entries too
