"""Generalized Procrustes: find one shape A, and a rotation Rᵢ for each noisy copy Yᵢ of it."""

import quotorch as qt
import geoopt
import torch

rotations = qt.manifolds.SpecialOrthogonal()


def problem(clouds=50, points=10):
    shape = torch.randn(3, points, dtype=torch.float64)
    Y = rotations.random(clouds, 3, 3, dtype=torch.float64) @ shape + 0.1 * torch.randn(clouds, 3, points)
    start = rotations.random(clouds, 3, 3, dtype=torch.float64)
    return shape, lambda R, A: (R @ A - Y).square().sum(), (start, Y[0].clone())


if __name__ == "__main__":
    torch.manual_seed(0)
    shape, cost, starts = problem()
    R, A = geoopt.ManifoldParameter(starts[0]), torch.nn.Parameter(starts[1])
    result = qt.optim.minimize(lambda: cost(R, A), [R, A])
    print(result)
    assert result.converged
    assert (rotations.projx(shape @ A.T) @ A - shape).abs().max() < 0.06  # up to one rotation of it all
