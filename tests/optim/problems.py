"""Small problems with known solutions, for the tests of `minimize` and `check_hessian`."""

import math

import geoopt
import pytest
import torch

from tests.helpers import close, orthonormal

each_method = pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-region"])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def symmetric(n):
    noise = randn(n, n)
    return (noise + noise.T) / 2


def point(manifold, *shape, dtype=torch.float64, device="cpu"):
    return geoopt.ManifoldParameter(manifold.random(*shape, dtype=dtype, device=device))


def on_the_sphere():
    matrix, x = symmetric(12), geoopt.ManifoldParameter(orthonormal(12, 1)[:, 0], geoopt.Sphere())
    return x, lambda: x @ matrix @ x, lambda: close(x @ matrix @ x, torch.linalg.eigvalsh(matrix)[0])


def on_positive_matrices():
    """The likeliest covariance of a Gaussian is the sample's."""
    data = randn(50, 4) * torch.logspace(0, -1, 4)
    sample = data.T @ data / 50
    x = geoopt.ManifoldParameter(torch.eye(4).double(), geoopt.SymmetricPositiveDefinite())
    return x, lambda: x.logdet() + torch.linalg.solve(x, sample).trace(), lambda: close(x, sample, 1e-8)


def in_hyperbolic_space(manifold):
    """The mean of three points is the centre about which they lie evenly."""
    manifold, angles = manifold.double(), torch.arange(3).double() * 2 * math.pi / 3
    spokes = 0.4 * torch.stack([0 * angles, angles.cos(), angles.sin()], 1)
    centre = manifold.expmap0(torch.tensor([0, 0.3, -0.5]).double())
    points = manifold.expmap(centre, manifold.transp0(centre, spokes))
    x = geoopt.ManifoldParameter(manifold.expmap0(torch.tensor([0, -0.8, 0.4]).double()), manifold)
    return x, lambda: manifold.dist(x, points).square().sum(), lambda: close(x, centre, 1e-7)


GEOOPTS = {
    "sphere": on_the_sphere,
    "positive definite": on_positive_matrices,
    "Poincaré ball": lambda: in_hyperbolic_space(geoopt.PoincareBall()),
    "hyperboloid": lambda: in_hyperbolic_space(geoopt.Lorentz()),
}
