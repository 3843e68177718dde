"""By default, "converged" means solved: in any units, and at no saddle."""

import geoopt
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

import quotorch as qt
from quotorch.manifolds import (
    EmbeddedManifold,
    Grassmann,
    PositiveDefinite,
    Quotient,
    SpecialOrthogonal,
    Stiefel,
)
from quotorch.optim import minimize
from tests.helpers import close
from tests.optim.problems import each_method, point, randn, symmetric

each_scale = pytest.mark.parametrize("scale", [1e-9, 1e-4, 1.0, 1e9])


@each_method
@each_scale
def test_the_eigenspace_is_solved_in_any_units(method, scale, dtype):
    matrix, x = torch.cov(scale * torch.randn(100, 500, dtype=dtype)), point(Grassmann(), 100, 5, dtype=dtype)
    result = minimize(lambda: -(x * (matrix @ x)).sum(), x, method=method)
    top = torch.linalg.eigh(matrix.double()).eigenvectors[:, -5:]
    assert result.converged
    assert Grassmann().dist(top, x.double()) < (1e-6 if dtype == torch.float64 else 1e-3)
    assert result.curvature > 0


def completion(scale, dtype):
    factor = torch.randn(100, 3, dtype=dtype) * torch.tensor([1.0, 0.3, 0.1])
    truth, seen = scale * factor @ factor.T, torch.rand(100, 100) < 0.5
    x = point(Quotient(), 100, 3, dtype=dtype)
    return (
        x,
        lambda: (x @ x.T - truth)[seen].square().sum(),
        lambda: (x @ x.T - truth).double().norm() / truth.double().norm(),
    )


@each_method
@each_scale
def test_the_completion_is_solved_in_any_units(method, scale, dtype):
    x, cost, error = completion(scale, dtype)
    result = minimize(cost, x, method=method)
    assert error() < 1e-3 or not result.converged
    assert result.converged or dtype == torch.float32


def test_a_tolerance_scales_with_the_cost():
    x, cost, error = completion(1.0, torch.float64)
    assert minimize(lambda: 1e14 * cost(), x, tolerance=1e8).converged
    assert error() < 1e-6


@each_method
@pytest.mark.parametrize("columns", [[-1, -2], [9, 10], [0, 2]], ids=["maximum", "middle", "weakest saddle"])
@pytest.mark.parametrize("tolerance", [None, 1e-8])
def test_a_start_at_a_saddle_reaches_the_minimum(method, columns, tolerance):
    values, vectors = torch.linalg.eigh(matrix := symmetric(200))
    x = geoopt.ManifoldParameter(vectors[:, columns], manifold=Grassmann())
    result = minimize(lambda: (x * (matrix @ x)).sum(), x, method=method, tolerance=tolerance)
    assert result.converged
    close(result.value, values[:2].sum(), 1e-6)
    assert result.curvature >= 2 * (values[2] - values[1]) - 1e-6


@each_method
@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_plain_factors_leave_zero(method, scale, dtype):
    target = scale * torch.randn(12, 2, dtype=dtype) @ torch.randn(2, 9, dtype=dtype)
    left, right = (torch.zeros(n, 2, dtype=dtype, requires_grad=True) for n in target.shape)
    assert minimize(lambda: (left @ right.T - target).square().sum(), [left, right], method=method).converged
    close(left @ right.T, target, 1e-4, scale=target.abs().max())


@each_method
def test_a_kink_at_the_maximum_is_left(method):
    rotations, target = SpecialOrthogonal(), torch.tensor([1.0, -1, -1]).double().diag()
    x = geoopt.ManifoldParameter(torch.eye(3).double(), manifold=rotations)
    assert minimize(lambda: rotations.dist(x, target).square(), x, method=method).value < 1e-10


def test_a_minimum_at_zero_is_reached():
    x, weights = randn(5).requires_grad_(), torch.arange(1, 6)
    assert minimize(lambda: (weights * x**4).sum(), x).converged
    assert x.norm() < 1e-8


@each_method
@pytest.mark.parametrize("seed", range(4))
def test_a_valley_that_rounding_hides_is_not_called_solved(method, seed, dtype):
    torch.manual_seed(seed)
    cloud, turn = torch.randn(50, 3, dtype=dtype) + 1e4, SpecialOrthogonal().random(3, 3, dtype=dtype)
    moved, shift = cloud @ turn + torch.tensor([1.0, 2, 3]), torch.zeros(3, dtype=dtype, requires_grad=True)
    x = geoopt.ManifoldParameter(torch.eye(3, dtype=dtype), manifold=SpecialOrthogonal())
    result = minimize(
        lambda: (cloud @ x + shift - moved).square().sum(), [x, shift], method=method, max_iterations=300
    )
    assert result.value < 0.1 or not result.converged
    assert result.status != "precision" or "may be far from a minimum" in result.reason


@each_method
@pytest.mark.parametrize(
    "manifold", [PositiveDefinite(), geoopt.SymmetricPositiveDefinite()], ids=["ours", "geoopt"]
)
def test_a_singular_best_matrix_is_neared_from_inside(method, manifold, dtype):
    target, x = symmetric(5).to(dtype), geoopt.ManifoldParameter(torch.eye(5, dtype=dtype), manifold=manifold)

    def cost():
        assert torch.linalg.eigvalsh(x.detach().double())[0] > 0
        return (x - target).square().sum()

    least = torch.linalg.eigvalsh(target).clamp_max(0).square().sum().item()
    assert minimize(cost, x, method=method, max_iterations=300).value == pytest.approx(least, rel=1e-3)


def test_the_birkhoff_polytope_is_sent_to_constraints():
    x = geoopt.ManifoldParameter(torch.eye(5), manifold=geoopt.BirkhoffPolytope())
    with pytest.raises(ValueError, match=r"BirkhoffPolytope.*inequalities"):
        minimize(lambda: x.square().sum(), x)


def test_trust_regions_solve_a_cost_in_numpy():
    matrix, x = symmetric(20).numpy(), point(Grassmann(), 20, 3)

    class Trace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.tensor(np.sum(x.numpy() * (matrix @ x.numpy())))

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.from_numpy(2 * matrix @ ctx.saved_tensors[0].numpy())

    result = minimize(lambda: Trace.apply(x), x, method="trust-region")
    assert (result.converged, result.iterations < 30) == (True, True)
    assert result.value == pytest.approx(np.linalg.eigvalsh(matrix)[:3].sum(), abs=1e-10)


class Circle(EmbeddedManifold):
    ndim = 1

    def projx(self, z):
        return z / z.abs()

    def proju(self, z, u):
        return u - z * (z.conj() * u).real


class CircleInNumPy(Circle):
    def proju(self, z, u):
        z, u = z.numpy(), u.numpy()
        return torch.from_numpy(u - z * (z.conj() * u).real)


class GeooptCircle(geoopt.Manifold):
    ndim, name = 1, "circle"
    projx, proju, egrad2rgrad, transp = Circle.projx, CircleInNumPy.proju, Circle.egrad2rgrad, Circle.transp
    inner, retr, expmap = Circle.inner, Circle.retr, Circle.expmap

    def _check_point_on_manifold(self, z, *vector, **_):
        return torch.allclose(z.abs(), torch.ones(()).double()), None

    _check_vector_on_tangent = _check_point_on_manifold


@each_method
@pytest.mark.parametrize(
    "manifold", [Circle(), CircleInNumPy(), GeooptCircle()], ids=lambda one: type(one).__name__
)
def test_a_manifold_of_ones_own_that_passes_the_check_is_solved(manifold, method):
    start, target = torch.randn(2, 6, dtype=torch.complex128)
    assert qt.verify.check_manifold(manifold, (6,), dtype=start.dtype, steps=5)
    z = geoopt.ManifoldParameter(start, manifold=manifold)
    result = minimize(lambda: (z - target).abs().square().sum(), z, method=method)
    assert (result.converged, result.iterations < 60) == (True, True)
    close(z, target / target.abs(), 1e-7)


def chain(n=400):
    matrix = scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (n, n)).tocsc()
    return torch.from_numpy(matrix.toarray()), scipy.sparse.linalg.splu(matrix)


@each_method
def test_a_preconditioner_undoes_ill_conditioning(method):
    (matrix, factors), x, shift = chain(), point(Grassmann(), 400, 3), randn(2).requires_grad_()
    result = minimize(
        lambda: (x * (matrix @ x)).sum() + (shift - 1).square().sum(),
        [x, shift],
        method=method,
        preconditioner=lambda u, v: (torch.from_numpy(factors.solve(u.numpy())), v),
    )
    assert (result.converged, result.iterations < 80) == (True, True)
    assert result.value == pytest.approx(torch.linalg.eigvalsh(matrix)[:3].sum().item(), rel=1e-9)


@each_method
@pytest.mark.parametrize(
    ("solve", "message"),
    [
        (lambda u: -u, "not positive definite"),
        (lambda u: u * torch.tensor([1.0, 1, -0.05]), "not positive definite"),
        (lambda u: u * torch.nan, "not positive definite"),
        (lambda u: u.T, r"shape \(3, 8\) .* needs \(8, 3\)"),
        (lambda u: (u, u), "a tensor for each of the 1"),
        (lambda u: None, "returned a NoneType"),
    ],
)
def test_a_bad_preconditioner_is_named(method, solve, message):
    x, target = point(Stiefel(), 8, 3), randn(8, 3)
    with pytest.raises(ValueError, match=message):
        minimize(lambda: (x - target).square().sum(), x, method=method, preconditioner=solve)


@each_method
def test_a_stiff_direction_hides_no_saddle_and_a_huge_entry_no_valley(method):
    a, b, c = (torch.full((2,), value, requires_grad=True) for value in (0.0, 0.0, 1.0))
    assert (
        minimize(
            lambda: (a.outer(b) - 1).square().sum() + 1e4 * (c - 1).square().sum(), [a, b, c], method=method
        ).value
        < 1e-8
    )
    x = torch.tensor([1e7, -1.2, 1], dtype=torch.float64, requires_grad=True)
    result = minimize(
        lambda: (x[0] - 1e7) ** 2 + 100 * (x[2] - x[1] ** 2) ** 2 + (1 - x[1]) ** 2, x, method=method
    )
    assert (result.converged, result.value < 1e-6) == (True, True)
