"""`minimize` finds what closed forms, SciPy and pymanopt find."""

import itertools

import geoopt
import numpy as np
import pymanopt
import pytest
import scipy.linalg
import scipy.optimize
import torch

import quotorch as qt
from quotorch.manifolds import Grassmann, Quotient, SpecialOrthogonal, Stiefel
from quotorch.optim import minimize
from quotorch.optim._solve.lbfgs import LBFGS
from quotorch.optim._solve.problem import Problem
from quotorch.optim._solve.start import first_iterate
from quotorch.optim._solve.variables import variables_of
from tests.helpers import QUOTIENTS, close, conditioned, drift, orthonormal
from tests.optim.problems import (
    GEOOPTS,
    each_method,
    on_positive_matrices,
    on_the_sphere,
    point,
    randn,
    symmetric,
)


def solved(cost, params, method, tolerance=1e-9):
    result = minimize(cost, params, method=method, tolerance=tolerance)
    assert result.converged, result
    assert result.gradient_norm <= tolerance
    assert result.value == cost().item()
    return result


@each_method
@pytest.mark.parametrize(
    "manifold",
    [Grassmann(), Stiefel(), geoopt.Stiefel(), geoopt.Scaled(geoopt.EuclideanStiefel(), 3.0)],
    ids=str,
)
def test_eigenvalues(manifold, method, device):
    matrix = symmetric(20).to(device)
    x = geoopt.ManifoldParameter(orthonormal(20, 3).to(device), manifold=manifold)
    result = solved(lambda: (x * (matrix @ x)).sum(), [x], method)
    close(result.value, torch.linalg.eigvalsh(matrix)[:3].sum().item(), 1e-7)
    close(torch.linalg.eigvalsh(x.T @ matrix @ x), torch.linalg.eigvalsh(matrix)[:3], 1e-12)
    assert drift(x) < 1e-14


@each_method
def test_a_singular_value_decomposition(method):
    matrix, weights = randn(12, 8), torch.tensor([3.0, 2.0, 1.0])
    u, v = point(Stiefel(), 12, 3), point(Stiefel(), 8, 3)
    solved(lambda: -(u * (matrix @ v) * weights).sum(), [u, v], method)
    close(u.T @ matrix @ v, torch.linalg.svdvals(matrix)[:3].diag(), 1e-8)


@each_method
def test_procrustes_for_a_batch(method):
    a, b, rotations = randn(4, 10, 3), randn(4, 10, 3), point(SpecialOrthogonal(), 4, 3, 3)
    b[..., 0] *= (a.mT @ b).det().sign()[:, None]  # so that SciPy's orthogonal matrix is a rotation
    solved(lambda: (a @ rotations - b).square().sum(), rotations, method)
    close(
        rotations,
        np.stack([scipy.linalg.orthogonal_procrustes(*pair)[0] for pair in zip(a, b, strict=True)]),
        1e-8,
    )


@each_method
@pytest.mark.parametrize("manifold", QUOTIENTS)
def test_the_best_low_rank_fit(manifold, method):
    basis, values = orthonormal(10, 10), torch.tensor([3, 2, 1.5, 0.5, 0.3, 0, 0, -1, -1, -2]).double()
    target, x = basis * values @ basis.T, point(manifold, 10, 3)
    solved(lambda: (x @ x.T - target).square().sum(), x, method)
    close(x @ x.T, basis[:, :3] * values[:3] @ basis[:, :3].T, 1e-8)


@pytest.mark.slow
@each_method
@pytest.mark.parametrize("rest", [0.0, -0.5], ids=["an exact fit", "with a residual"])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_a_best_point_of_lower_rank_is_reached_quickly_at_any_scale_and_is_a_point(rest, scale, method):
    basis, values = orthonormal(16, 16), torch.tensor([1.0, 1e-3] + [rest] * 14).double()
    target, x = basis * values @ basis.T, point(Quotient(), 16, 6)
    result = solved(
        lambda: scale * (x @ x.T - target).square().sum(), x, method, 1e-8 * min(scale, scale**0.5)
    )
    assert result.iterations < (400 if rest else 120)
    close(x @ x.T, basis * values.clamp_min(0) @ basis.T, 1e-7)
    assert x.manifold.check_point_on_manifold(x)


def test_a_point_that_lost_rank_in_float32_can_be_solved_on():
    target, x = torch.tensor([1.0, -1, -1, -1]).diag(), point(Quotient(), 4, 3, dtype=torch.float32)
    for _ in range(2):
        minimize(lambda: (x @ x.T - target).square().sum(), x, tolerance=0, max_iterations=60)
        assert x.manifold.check_point_on_manifold(x)
    assert torch.linalg.svdvals(x)[-1] < 1e-5


def test_the_preconditioned_metric_undoes_ill_conditioning_from_any_representative():
    factor, start, counts, ends = conditioned(20, 4, condition=100.0), orthonormal(20, 4), [], []
    for metric in ("preconditioned", "preconditioned", "euclidean"):
        x = geoopt.ManifoldParameter(start @ orthonormal(4, 4), Quotient(metric=metric))
        result = minimize(lambda x=x: (x @ x.T - factor @ factor.T).square().sum(), x, tolerance=1e-10)
        counts.append(result.iterations), ends.append([step.value for step in result.history[:10]])
    assert ends[0] == pytest.approx(ends[1], rel=1e-8)
    assert 5 * counts[0] < counts[2]


@each_method
def test_rosenbrock_equals_scipy(method):
    start = np.array([-1.2, 1.0, 0.8, 1.9, 1.2])
    x = torch.tensor(start, requires_grad=True)
    result = solved(lambda: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(), x, method)
    options = {"gtol": 1e-9, "ftol": 0}
    peer = scipy.optimize.minimize(
        scipy.optimize.rosen, start, jac=scipy.optimize.rosen_der, method="L-BFGS-B", options=options
    )
    close(x, peer.x, 1e-7)
    assert method != "lbfgs" or result.evaluations < 1.5 * peer.nfev


@each_method
def test_a_cost_with_no_closed_form_equals_pymanopt(method):
    matrix, start = symmetric(9), orthonormal(9, 3)
    pull = 20 * start + randn(9, 3)

    def cost(x):
        return (x * (matrix @ x)).sum() + (x**4).sum() - (pull * x).sum()

    manifold = pymanopt.manifolds.Stiefel(9, 3)
    problem = pymanopt.Problem(manifold, pymanopt.function.pytorch(manifold)(cost))
    solver = pymanopt.optimizers.TrustRegions(verbosity=0, min_gradient_norm=1e-10)
    x = geoopt.ManifoldParameter(start.clone(), manifold=Stiefel())
    first = solved(lambda: cost(x), x, method).history[0]
    close(x, solver.run(problem, initial_point=start.numpy()).point, 1e-9)
    assert first.gradient_norm == pytest.approx(np.linalg.norm(problem.riemannian_gradient(start.numpy())))


@each_method
@pytest.mark.parametrize("name", GEOOPTS)
def test_geoopts_manifolds(name, method):
    x, cost, check = GEOOPTS[name]()
    gradient = x.manifold.egrad2rgrad(x.detach(), torch.autograd.grad(cost(), x)[0])
    length = x.manifold.inner(x.detach(), gradient).sum().sqrt().item()
    assert solved(cost, x, method, 1e-7).history[0].gradient_norm == pytest.approx(length, rel=1e-6)
    check()
    assert x.manifold.check_point_on_manifold(x)


def weighted_trace():
    matrix, x = symmetric(30), point(Stiefel(), 30, 3)
    return x, lambda: (x * (matrix @ x) * torch.tensor([3.0, 2.0, 1.0])).sum(), None


def eigenspace():
    matrix, x = symmetric(40), point(Grassmann(), 40, 3)
    return x, lambda: (x * (matrix @ x)).sum(), None


def weighted_fit():
    factor, weights, x = (
        conditioned(15, 3, condition=3.0),
        0.2 + symmetric(15).abs(),
        point(Quotient(), 15, 3),
    )
    target = factor @ factor.T + 0.01 * symmetric(15)
    return x, lambda: (weights * (x @ x.T - target).square()).sum(), None


@pytest.mark.parametrize(
    "build", [weighted_trace, eigenspace, weighted_fit, on_the_sphere, on_positive_matrices]
)
def test_trust_regions_converge_superlinearly(build):
    x, cost, _ = build()
    history = solved(cost, x, "trust-region", 1e-13).history
    norms = [step.gradient_norm / history[0].gradient_norm for step in history]
    near = [(a, b) for a, b in itertools.pairwise(norms) if a < 1e-3 and b > 1e-13]
    assert near
    assert all(b < 10 * a**1.5 for a, b in near)
    assert sum(norm < 1e-3 for norm in norms) <= 5  # ten more digits


@each_method
def test_a_model_with_every_kind_of_parameter(method):
    """Each part has its own known minimum, in its own dtype."""
    layers = torch.nn.ModuleList(
        [
            qt.nn.constrain(torch.nn.Conv2d(4, 4, 2, groups=2), Stiefel()),
            qt.nn.constrain(torch.nn.Embedding(5, 3, sparse=method != "trust-region"), geoopt.Sphere()),
            qt.nn.StiefelLinear(5, 2),
            qt.nn.QuotientLinear(5, 2),
        ]
    ).double()
    odd, phases = (
        torch.nn.Parameter(torch.tensor(3.0)),
        torch.nn.Parameter(torch.randn(3, dtype=torch.cdouble)),
    )
    goals = [randn(4, 2, 2, 2), randn(5, 3), randn(2, 5), randn(2, 5)]
    layers[0].bias.requires_grad_(False)
    frozen = layers[0].bias.clone()

    def cost():
        weights = [layers[0].weight, layers[1](torch.arange(5)), layers[2].weight]
        gram = layers[3].weight.T @ layers[3].weight - goals[3].T @ goals[3]
        misses = [*map(torch.sub, weights, goals), gram, layers[2].scale - 2, odd, phases - 1j]
        return sum(miss.abs().square().sum() for miss in misses)

    solved(cost, [odd, phases, *layers.parameters(), odd], method, 1e-6)
    for layer, goal in zip(layers[:3], goals, strict=False):
        close(layer.weight, layer.weight.manifold.projx(goal), 1e-5)
    close(layers[3].weight.T @ layers[3].weight, goals[3].T @ goals[3], 1e-5)
    close(phases, torch.full((3,), 1j), 1e-5)
    assert torch.equal(layers[0].bias, frozen)
    assert all(one.grad is None for one in layers.parameters())


def test_the_compact_form_equals_dense_bfgs_updates():
    matrix, x = conditioned(8, 8, condition=30.0), randn(8).requires_grad_()
    problem = Problem(lambda: (matrix @ x).square().sum() + (x**4).sum(), variables_of(x), second_order=False)
    with torch.no_grad():
        solver, iterates = LBFGS(problem.space, 3), [first_iterate(problem, [x.detach().clone()])]
        for _ in range(7):
            iterates.append(solver.step(iterates[-1]))
        found = solver._direction(iterates[-1])
    pairs = [
        (b.points[0] - a.points[0], b.differential - a.differential) for a, b in itertools.pairwise(iterates)
    ]
    inverse = torch.eye(8).double() * (pairs[-1][0] @ pairs[-1][1]) / pairs[-1][1].square().sum()
    for s, y in pairs[-3:]:
        left = torch.eye(8) - s.outer(y) / (s @ y)
        inverse = left @ inverse @ left.T + s.outer(s) / (s @ y)
    close(found, -inverse @ iterates[-1].differential, 1e-11)


@pytest.mark.slow
@each_method
@pytest.mark.parametrize("manifold", [Stiefel(), Quotient(), geoopt.Stiefel()], ids=str)
def test_no_n_by_n_matrix(manifold, method):
    x = geoopt.ManifoldParameter(orthonormal(200_000, 2), manifold)  # an n×n matrix would take 320 GB
    result = minimize(lambda: (x[:3] - 0.3).square().sum(), x, method=method, max_iterations=2)
    assert result.value < result.history[0].value
