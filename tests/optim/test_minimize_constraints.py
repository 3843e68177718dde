"""Equalities and inequalities, against SciPy."""

import geoopt
import numpy as np
import pytest
import scipy.optimize
import torch

from quotorch.manifolds import Oblique
from quotorch.optim import minimize
from tests.helpers import close
from tests.optim.problems import each_method, randn


def by_scipy(cost, start, equalities):
    """Under x ≥ 0."""

    def of_numpy(function):
        return lambda x: function(torch.from_numpy(x).view_as(start)).numpy()

    constraints, bounds = {"type": "eq", "fun": of_numpy(equalities)}, [(0, None)] * start.numel()
    options = {"constraints": constraints, "bounds": bounds, "options": {"ftol": 1e-14, "maxiter": 500}}
    found = scipy.optimize.minimize(of_numpy(cost), start.flatten().numpy(), method="SLSQP", **options)
    return found.x.reshape(start.shape)


@each_method
@pytest.mark.parametrize(("cost_unit", "unit"), [(1, 1), (1e-9, 1e6), (1e9, 1e-6)])
def test_least_squares_on_the_simplex(method, cost_unit, unit, dtype):
    data, target = randn(30, 12), randn(30)
    expected = by_scipy(
        lambda x: (data @ x - target).square().sum(), torch.ones(12) / 12, lambda x: x.sum() - 1
    )
    x, data, target = torch.zeros(12, dtype=dtype, requires_grad=True), data.to(dtype), target.to(dtype)

    def cost():
        return cost_unit * (data @ x - target).square().sum()

    result = minimize(
        cost, x, method=method, equalities=lambda: unit * (x.sum() - 1), inequalities=lambda: -x
    )
    accuracy = 1e-6 if dtype == torch.float64 else 1e-3
    assert (result.converged, result.value) == (True, cost().item())
    assert (
        result.violation == max(abs(unit * (x.sum() - 1).item()), -x.min().item()) or dtype == torch.float32
    )
    close(x, expected, accuracy)
    of_sum, of_bounds = result.multipliers["equalities"], result.multipliers["inequalities"]
    gradient = torch.autograd.grad(cost(), x)[0]
    close(gradient + unit * of_sum, of_bounds, 10 * accuracy, scale=gradient.abs().max())
    assert (of_bounds >= 0).all()


@each_method
def test_the_nearest_doubly_stochastic_matrix(method):
    target, x = randn(5, 5), torch.eye(5).double().requires_grad_()

    def sums(x):
        return [x.sum(0) - 1, x.sum(1) - 1]

    expected = by_scipy(lambda x: (x - target).square().sum(), x.detach(), lambda x: torch.cat(sums(x))[:-1])
    result = minimize(
        lambda: (x - target).square().sum(),
        x,
        method=method,
        equalities=lambda: sums(x),
        inequalities=lambda: -x,
    )
    assert (result.converged, result.violation < 1e-8) == (True, True)
    assert [one.shape for one in result.multipliers["equalities"]] == [(5,), (5,)]
    close(x, expected, 1e-6)


@each_method
@pytest.mark.parametrize("tolerance", [None, 1e-7])
def test_nonnegative_pca_on_the_sphere(method, tolerance):
    spike, noise = randn(20).clamp_min(0), randn(20, 20)
    matrix, start = spike.outer(spike) + (noise + noise.T) / 4, torch.ones(20).double() / np.sqrt(20)
    expected = by_scipy(lambda x: -x @ matrix @ x, start, lambda x: x @ x - 1)
    x = geoopt.ManifoldParameter(start[None].clone(), manifold=Oblique())
    result = minimize(
        lambda: -(x @ matrix * x).sum(), x, method=method, inequalities=lambda: -x, tolerance=tolerance
    )
    assert (result.converged, result.violation < 1e-7) == (True, True)
    close(x[0], expected, 1e-6)


@each_method
def test_a_linear_program_and_a_start_where_the_constraint_is_flat(method):
    prices, x = torch.tensor([3.0, 1, 2]).double(), torch.zeros(3).double().requires_grad_()
    assert minimize(
        lambda: prices @ x, x, method=method, equalities=lambda: x.sum() - 1, inequalities=lambda: -x
    ).converged
    close(x, [0.0, 1, 0], 1e-7)
    x.data.zero_()
    assert minimize(lambda: prices @ x**2, x, method=method, equalities=lambda: x @ x - 1).converged
    close(x.abs(), [0.0, 1, 0], 1e-6)


@each_method
def test_constraints_that_cannot_be_met_say_so(method, dtype):
    x = torch.randn(4, dtype=dtype, requires_grad=True)
    result = minimize(
        lambda: x @ x, x, method=method, equalities=lambda: x.sum() + 1, inequalities=lambda: -x
    )
    assert (result.converged, result.status, result.violation > 0.1) == (False, "infeasible", True)
    assert "contradict" in result.reason


def test_a_constraint_that_is_no_number_is_explained():
    x = randn(4).requires_grad_()
    with pytest.raises(ValueError, match="as in `-x` for x ≥ 0"):
        minimize(lambda: x @ x, x, inequalities=lambda: x >= 0)


def test_a_huge_entry_excuses_no_contradiction():
    x = torch.tensor([1e4, 0.3], requires_grad=True)
    assert not minimize(
        lambda: (x[0] - 1e4) ** 2 + (x[1] - 1) ** 2, x, equalities=lambda: [x[1] - 0.5, x[1] - 0.52]
    ).converged


@pytest.mark.parametrize("start", [20.0, 30.0])
def test_a_steep_constraint_is_met_from_afar_beside_an_infinite_bound(start):
    x = torch.full((2,), start, dtype=torch.float64, requires_grad=True)
    result = minimize(lambda: -x.sum(), x, inequalities=lambda: [x.exp().sum() - 2, -torch.inf - x])
    assert (result.converged, result.violation < 1e-7) == (True, True)
    close(x, [0.0, 0.0], 1e-6)
