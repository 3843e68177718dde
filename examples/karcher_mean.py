"""The Karcher mean of covariance matrices. Unlike their sum, it has their determinants' geometric mean."""

import quotorch as qt
import geoopt
import torch

manifold = qt.manifolds.PositiveDefinite()


def problem(count=50, n=5):
    samples = torch.randn(count, n, 2 * n, dtype=torch.float64) * torch.logspace(0, -1, n)[:, None]
    A = samples @ samples.mT
    return A, lambda X: manifold.dist(X, A).square().sum(), torch.eye(n, dtype=torch.float64)


if __name__ == "__main__":
    torch.manual_seed(0)
    A, cost, start = problem()
    X = geoopt.ManifoldParameter(start, manifold=manifold)
    result = qt.optim.minimize(lambda: cost(X), X)
    print(result)
    assert result.converged
    assert abs(X.logdet() - A.logdet().mean()) < 1e-7
