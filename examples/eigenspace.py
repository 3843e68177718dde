"""The dominant subspace of a symmetric matrix: minimize −tr(XᵀAX) over the Grassmann manifold."""

import quotorch as qt
import geoopt
import torch


def problem(n=128, p=3):
    noise = torch.randn(n, n, dtype=torch.float64)
    A = (noise + noise.T) / 2
    return A, lambda X: -(X * (A @ X)).sum(), qt.manifolds.Grassmann().random(n, p, dtype=torch.float64)


if __name__ == "__main__":
    torch.manual_seed(0)
    A, cost, start = problem()
    X = geoopt.ManifoldParameter(start)
    result = qt.optim.minimize(lambda: cost(X), X)
    print(result)
    assert result.converged
    assert abs(result.value + torch.linalg.eigvalsh(A)[-3:].sum()) < 1e-9
