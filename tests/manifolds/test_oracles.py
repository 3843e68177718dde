"""The manifolds against independent implementations."""

import numpy as np
import pymanopt
import pytest
import scipy.integrate
import scipy.linalg
import torch
from hypothesis import given

from quotorch.manifolds import Quotient, Stiefel
from tests.helpers import MANIFOLDS, METRICS, QUOTIENTS, cases, close, conditioned, orthonormal


def single(case, manifold):
    return [t.reshape(-1, *t.shape[-2:])[0] for t in case.draw(manifold, torch.float64, "cpu")]


@pytest.mark.parametrize("manifold", QUOTIENTS)
@given(case=cases())
def test_projection_solves_the_sylvester_equation(manifold, case):
    x, u, v, _ = single(case, manifold)
    point, vector = x.numpy(), u.numpy()
    gram, overlap = point.T @ point, point.T @ vector
    weight = np.linalg.matrix_power(gram, METRICS[manifold.metric])
    # Gᵃ ζᵀL symmetric for ζ = ξ + LΛ, multiplied by G⁻ᵃ on both sides.
    inverse = np.linalg.inv(weight)
    turn = scipy.linalg.solve_sylvester(
        inverse @ gram, gram @ inverse, overlap.T @ inverse - inverse @ overlap
    )
    close(manifold.proju(x, u), vector + point @ turn, 1e-11)
    close(manifold.inner(x, u, v), np.trace(weight @ vector.T @ v.numpy()), 1e-11)


@given(case=cases())
def test_euclidean_quotient_equals_pymanopt(case):
    ours = Quotient(metric="euclidean")
    x, u, y, _ = single(case, ours)
    theirs = pymanopt.manifolds.PSDFixedRank(*x.shape)
    tangent = ours.proju(x, u)
    close(tangent, theirs.projection(x.numpy(), u.numpy()))
    close(ours.expmap(x, tangent), theirs.exp(x.numpy(), tangent.numpy()))
    close(ours.logmap(x, y), theirs.log(x.numpy(), y.numpy()), 1e-10)
    close(ours.dist(x, y), theirs.dist(x.numpy(), y.numpy()))


def test_distance_has_a_gradient_everywhere():
    manifold = Quotient(metric="euclidean")
    x, y = orthonormal(5, 3).requires_grad_(), conditioned(5, 3, condition=2.0).requires_grad_()
    assert torch.autograd.gradcheck(manifold.dist, (x, y))
    assert torch.autograd.grad(manifold.dist(x, x.detach()), x)[0].isfinite().all()


@pytest.mark.parametrize("manifold", [Quotient(), Quotient(metric="scale-invariant"), Stiefel()])
def test_inexact_maps_are_refused(manifold):
    x = manifold.random(5, 2)
    for name in ["dist", "logmap"] + ["expmap"] * isinstance(manifold, Quotient):
        with pytest.raises(NotImplementedError, match="no exact"):
            getattr(manifold, name)(x, x)


@pytest.mark.parametrize("length", [0.1, 100.0])
@given(case=cases())
def test_stiefel_retractions_equal_their_definitions(length, case):
    x, u, _, _ = single(case, Stiefel())
    point = x.numpy()
    tangent = pymanopt.manifolds.Stiefel(*x.shape).projection(point, u.numpy())
    close(Stiefel().proju(x, u), tangent)
    step = length * tangent

    q, r = scipy.linalg.qr(point + step, mode="economic")  # Householder
    half = step - point @ point.T @ step / 2
    skew, identity = half @ point.T - point @ half.T, np.eye(len(point))
    expected = {
        "qr": q * np.sign(np.diag(r)),
        "polar": scipy.linalg.polar(point + step)[0],
        "cayley": np.linalg.solve(identity - skew / 2, (identity + skew / 2) @ point),
    }
    for name, result in expected.items():
        close(Stiefel(retraction=name).retr(x, torch.tensor(step)), result, 1e-9)


def test_stiefel_expmap_follows_the_geodesic_equation():
    x = orthonormal(6, 3)
    u = Stiefel().proju(x, torch.randn_like(x))

    def acceleration(_, state):
        point, velocity = state.reshape(2, 6, 3)
        return np.stack([velocity, -point @ velocity.T @ velocity]).ravel()

    path = scipy.integrate.solve_ivp(acceleration, (0, 1), np.stack([x, u]).ravel(), rtol=1e-11, atol=1e-11)
    close(Stiefel().expmap(x, u), path.y[:18, -1].reshape(6, 3), 1e-8)


def test_stiefel_projx_is_the_nearest_point():
    x = torch.randn(9, 4)
    close(Stiefel().projx(x), scipy.linalg.polar(x.numpy())[0])


@pytest.mark.slow
@pytest.mark.parametrize("manifold", MANIFOLDS)
@pytest.mark.parametrize("shape", [(4, 2), (3, 3)])
def test_forward_mode_and_second_derivatives_equal_finite_differences(manifold, shape):
    x, u = orthonormal(*shape).requires_grad_(), 0.3 * torch.randn(shape, dtype=torch.float64)

    def travel(x, u):
        return manifold.transp(x, manifold.retr(x, u), u)

    assert torch.autograd.gradcheck(travel, (x, u.requires_grad_()), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(travel, (x, u), fast_mode=True)
