"""`minimize_each` solves each problem as `minimize` would, and no problem affects another."""

import math

import geoopt
import pytest
import torch

from quotorch.manifolds import (
    FixedRank,
    GeneralizedStiefel,
    Grassmann,
    Oblique,
    PositiveDefinite,
    Quotient,
    SpecialOrthogonal,
    Stiefel,
)
from quotorch.optim import minimize, minimize_each
from quotorch.optim._solve.batch import Batch
from quotorch.optim._solve.batch_second_order import newton_step
from quotorch.optim._solve.batch_start import first_iterates
from quotorch.optim._solve.chart import BatchQuotientChart
from quotorch.optim._solve.variables import variables_of
from tests.helpers import METRICS, close
from tests.optim.problems import point, randn
from tests.optim.test_minimize_converged import Circle, CircleInNumPy


def total(terms):
    return terms.flatten(1).sum(1)


def distances(x, y):
    return total((x - y).abs().square())


def hermitian(*shape, dtype=torch.float64):
    noise = torch.randn(*shape, shape[-1], dtype=dtype)
    return noise + noise.mH


def traces(x, matrices):
    return total(x.conj() * (matrices @ x)).real


def zeros(*shape, dtype=torch.float64):
    return torch.zeros(*shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128], ids=str)
def test_eigenproblems_of_every_scale_are_solved(dtype, device):
    scales = torch.logspace(-18, 18, 100).to(device)
    matrices = hermitian(100, 10, dtype=dtype).to(device) * scales[:, None, None]
    x = point(Grassmann(), 100, 10, 2, dtype=dtype, device=device)
    result = minimize_each(lambda: traces(x, matrices), x)
    values, vectors = torch.linalg.eigh(matrices.to(torch.promote_types(dtype, torch.float64)))
    assert result.status == ("converged",) * 100
    assert result.converged.all()
    assert result.value.dtype == values.dtype or dtype == torch.float32
    close(result.value / scales, values[:, :2].sum(1) / scales)
    close(x @ x.mH, vectors[..., :2] @ vectors[..., :2].mH, 1e-4 if dtype == torch.float32 else 1e-6)
    assert result.iterations.min() < result.iterations.max() < result.evaluations < 200
    assert (x.grad, result.solution) == (None, None)


def polar(y):
    u, _, vh = torch.linalg.svd(y, full_matrices=False)
    return u @ vh


def unit(y):
    return y / y.norm(dim=-1, keepdim=True)


@pytest.mark.parametrize(
    ("manifold", "shape", "dtype", "nearest"),
    [
        (Stiefel(), (5, 2), torch.complex128, polar),
        (Stiefel(retraction="cayley"), (5, 2), torch.float64, polar),
        (geoopt.Stiefel(), (5, 2), torch.float64, polar),
        (SpecialOrthogonal(), (3, 3), torch.float64, SpecialOrthogonal().projx),
        (Oblique(), (4, 3), torch.complex128, unit),
        (Oblique(), (3,), torch.float64, unit),
        (geoopt.Sphere(), (3,), torch.float64, unit),
        (Circle(), (4,), torch.complex128, torch.sgn),
        (CircleInNumPy(), (4,), torch.complex128, torch.sgn),
    ],
)
def test_nearest_points_are_found_beside_a_plain_parameter(manifold, shape, dtype, nearest, device):
    if isinstance(manifold, CircleInNumPy) and device.type != "cpu":
        pytest.skip("NumPy has no GPU")
    start, target = torch.randn(2, 6, *shape, dtype=dtype, device=device)
    shift, goal = torch.zeros(6).to(target.real).requires_grad_(), randn(6).to(device)
    x = geoopt.ManifoldParameter(start, manifold=manifold)
    assert minimize_each(lambda: distances(x, target) + (shift - goal).cosh(), [x, shift]).converged.all()
    close(x, nearest(target), 1e-6)
    close(shift, goal, 1e-6)


@pytest.mark.parametrize(
    "manifold", [*(Quotient(metric=name) for name in METRICS), FixedRank(rows=8)], ids=str
)
def test_low_rank_matrices_of_every_scale_are_completed(manifold, device):
    is_square = isinstance(manifold, Quotient)

    def product(x):
        return x @ x.mT if is_square else x[:, :8] @ x[:, 8:].mT

    truth = product(randn(5, 14, 2)) * torch.logspace(-8, 8, 5)[:, None, None]
    truth, x = truth.to(device), point(manifold, 5, 14, 2, device=device)
    weights = 0.2 + torch.rand_like(truth)
    assert minimize_each(lambda: total(weights * (product(x) - truth).square()), x).converged.all()
    assert (distances(product(x), truth) < 1e-12 * distances(truth, 0)).all()


def test_covariances_generalized_eigenvalues_and_hyperbolic_means_are_found():
    data = randn(4, 20, 3) * torch.logspace(-3, 3, 4)[:, None, None]
    sample, x = data.mT @ data, point(PositiveDefinite(), 4, 3, 3)
    assert minimize_each(lambda: x.logdet() + total(x.inverse() * sample), x).converged.all()
    close(x @ sample.inverse(), torch.eye(3).expand(4, 3, 3), 1e-6)

    mass, matrices = torch.arange(1.0, 7).double(), hermitian(4, 6)
    x = point(GeneralizedStiefel(mass.diag()), 4, 6, 2)
    lowest = torch.linalg.eigvalsh(matrices / mass.outer(mass).sqrt())[:, :2]
    close(minimize_each(lambda: traces(x, matrices), x).value, lowest.sum(1), 1e-10)

    for manifold in (geoopt.PoincareBall().double(), geoopt.Lorentz().double()):
        a, b, start = manifold.expmap0(0.4 * randn(3, 4, 3) * torch.tensor([0, 1, 1]))
        x = geoopt.ManifoldParameter(start, manifold=manifold)
        result = minimize_each(lambda: sum(manifold.dist(x, y).square() for y in (a, b)), x)  # noqa: B023
        assert result.converged.all()
        close(x, manifold.expmap(a, manifold.logmap(a, b) / 2), 1e-6)


@pytest.mark.parametrize("tolerance", [None, 1e-4])
def test_every_saddle_is_left(tolerance, dtype):
    values, vectors = torch.linalg.eigh(matrices := hermitian(200, 10, dtype=dtype))
    columns = torch.tensor([[8, 9], [4, 5], [0, 2], [0, 1]]).repeat(50, 1)
    x = geoopt.ManifoldParameter(vectors.gather(2, columns[:, None].expand(-1, 10, -1)), manifold=Grassmann())
    result = minimize_each(lambda: traces(x, matrices), x, tolerance=tolerance)
    assert result.converged.all()
    close(result.value, values[:, :2].sum(1), 1e-5)
    assert tolerance is None or (result.gradient_norm <= tolerance).all()


def test_plain_factors_leave_zero_and_a_rotation_leaves_a_kink(dtype):
    scales = torch.logspace(-9, 9, 7)[:, None, None]
    target = scales * torch.randn(7, 8, 2, dtype=dtype) @ torch.randn(7, 2, 6, dtype=dtype)
    left, right = zeros(7, 8, 2, dtype=dtype), zeros(7, 2, 6, dtype=dtype)
    assert minimize_each(lambda: distances(left @ right, target), [left, right]).converged.all()
    close(left @ right / scales, target / scales, 1e-4)

    rotations, turn = SpecialOrthogonal(), torch.tensor([1.0, -1, -1], dtype=dtype).diag()
    x = geoopt.ManifoldParameter(torch.eye(3, dtype=dtype).repeat(2, 1, 1), manifold=rotations)
    assert minimize_each(lambda: rotations.dist(x, turn).square(), x).value.max() < 1e-8


def test_a_valley_that_rounding_hides_is_not_called_solved(dtype):
    cloud = torch.randn(20, 50, 3, dtype=dtype) + 1e4
    moved = cloud @ SpecialOrthogonal().random(20, 3, 3, dtype=dtype) + torch.tensor([1.0, 2, 3])
    x, shift = point(SpecialOrthogonal(), 20, 3, 3, dtype=dtype), zeros(20, 1, 3, dtype=dtype)
    result = minimize_each(lambda: distances(cloud @ x + shift, moved), [x, shift], max_iterations=100)
    assert ((result.value < 0.1) | ~result.converged).all()


def test_each_failure_is_its_own_problems_status():
    x = torch.tensor([[0.7, 0.0]] * 6 + [[math.nan, 0]], dtype=torch.float64, requires_grad=True)

    def cost():
        a = x[:, 0]
        kinds = [a[0] ** 2, a[1] * math.nan, a[2], (a[3] - 0.3).abs() + 0.1 * a[3], (a[4] + 1).sqrt()]
        return torch.stack([*kinds, a[5] ** 2 + torch.rand(()), a[6] ** 2]) + x[:, 1].square()

    result = minimize_each(cost, x)
    expected = ("converged", "non-finite", "unbounded", "stalled", "non-finite", "noisy", "non-finite")
    assert result.status == expected
    assert result.converged.tolist() == [True] + [False] * 6
    assert (x[1, 0], x[6, 0].isnan(), result.value[[1, 6]].isnan().all()) == (0.7, True, True)
    assert str(result).startswith("1 of 7 problems converged")


@pytest.mark.parametrize("manifold", [Grassmann(), Quotient(), PositiveDefinite(), Oblique()], ids=str)
def test_a_problems_steps_do_not_depend_on_the_others(manifold):
    def solve(targets, starts):
        x = geoopt.ManifoldParameter(starts.clone(), manifold=manifold)
        return minimize_each(lambda: distances(x @ x.mT, targets), x, max_iterations=8), x

    shape = (4, 5, 5 if isinstance(manifold, PositiveDefinite) else 2)
    targets, starts = hermitian(4, 5).matrix_power(2), manifold.random(*shape, dtype=torch.float64)
    targets[0], targets[1], starts[2] = math.nan, 1e12 * targets[1], math.nan
    (together, x), (alone, y) = solve(targets, starts), solve(targets[3:], starts[3:])
    assert (together.status[3], together.iterations[3]) == (alone.status[0], alone.iterations[0])
    assert (alone.status, alone.iterations.item()) == (("iterations",), 8)
    close(x[3], y[0], 1e-10)


@pytest.mark.parametrize(
    "mixed",
    [
        lambda x: x - x.mean(0),
        lambda x: x + 1e-3 * x.detach().sum(),
        lambda x: x.flip(0),
        lambda x: x.index_add(0, torch.tensor([5]), x[37:38]),
    ],
)
def test_a_cost_that_mixes_the_problems_is_refused(mixed):
    x, target = zeros(40, 3), randn(40, 3)
    with pytest.raises(ValueError, match="mixes the problems"):
        minimize_each(lambda: distances(mixed(x), target), x)
    assert not x.any()


def test_bad_calls_are_explained():
    x, shared, frame, span = zeros(4, 3), zeros(3), point(Stiefel(), 4, 3), point(Grassmann(), 4, 5, 2)
    for cost, params, message in [
        (lambda: x.square().sum(), x, r"shape \(\) .* shape \(4,\)"),
        (lambda: 1.0, x, "returned a float"),
        (lambda: distances(x, shared), [x, shared], "first dimension must count the problems"),
        (lambda: distances(frame, 1), frame, "ties the entries of its first dimension"),
        (lambda: distances(x, 1), [x, zeros(4)], "does not depend on parameter 1"),
        (lambda: span[:, 0, 0], span, "depends on the basis"),
    ]:
        with pytest.raises(ValueError, match=message):
            minimize_each(cost, params)


def test_an_exception_leaves_the_best_points_so_far():
    x, matrices, calls = point(Grassmann(), 5, 8, 2), hermitian(5, 8), iter(range(25))
    before = traces(x, matrices)
    with pytest.raises(StopIteration):
        minimize_each(lambda: traces(x, matrices) + 0 * next(calls), x)
    assert (traces(x, matrices) < before).all()


def test_a_far_target_on_a_curved_manifold_is_reached(dtype):
    scales = torch.logspace(0, 12 if dtype == torch.float64 else 5, 6, dtype=dtype)[:, None, None]
    target = scales * torch.tensor([1, 2, 3]).diag()
    x = geoopt.ManifoldParameter(torch.eye(3).to(scales).repeat(6, 1, 1), manifold=PositiveDefinite())
    assert minimize_each(lambda: distances(x, target), x).converged.all()
    close(x / scales, target / scales, 1e-4)


@pytest.mark.parametrize(("solve", "reduced"), [(minimize_each, torch.clone), (minimize, torch.sum)])
def test_the_end_of_the_floats_is_no_minimum(solve, reduced):
    x = geoopt.ManifoldParameter(1e34 * torch.eye(2)[None], manifold=PositiveDefinite())
    assert not solve(lambda: -reduced(x.logdet()), x, max_iterations=30).converged


def test_newtons_step_is_not_zero_where_the_shift_cancels_the_curvature():
    x = geoopt.ManifoldParameter(torch.ones(1, 1, 1, dtype=torch.float64), manifold=PositiveDefinite())
    batch = Batch(lambda: -total(x), variables_of(x, ambient=False), 1, BatchQuotientChart)
    with torch.no_grad():
        at = first_iterates(batch, x.detach().flatten(1))
        step, fall = newton_step(at, at.is_finite, torch.zeros_like(at.value))
    assert (step.item(), fall.item()) == (1, 0.5)
