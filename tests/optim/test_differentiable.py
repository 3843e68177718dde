"""`differentiable=True` gives the gradient of the exact solution, or raises."""

import math

import geoopt
import pytest
import torch

from quotorch.manifolds import (
    EmbeddedManifold,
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
from tests.helpers import METRICS, close
from tests.optim.problems import each_method, point, randn
from tests.optim.test_minimize_converged import Circle
from tests.optim.test_minimize_each import distances, hermitian, polar, total, traces, unit, zeros


def solved_together(cost, params, **options):
    return minimize(lambda: cost().sum(), params, differentiable=True, **options)


def solved_each(cost, params, **options):
    return minimize_each(cost, params, differentiable=True, **options)


each_solver = pytest.mark.parametrize("solved", [solved_together, solved_each], ids=["minimize", "each"])


def same_gradients(ours, exact, inputs, tolerance=1e-6):
    weights = torch.randn_like(exact)
    close(ours, exact, tolerance)
    found, expected = (
        torch.autograd.grad((weights * one).sum().real, inputs, retain_graph=True) for one in (ours, exact)
    )
    for one, other in zip(found, expected, strict=True):
        close(one, other, tolerance, scale=other.abs().max())


def projector(x):
    return x @ x.mH


@each_solver
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128], ids=str)
def test_an_eigenspace_has_the_gradient_of_eigh(solved, dtype, device):
    data = torch.randn(3, 6, 6, dtype=dtype, device=device, requires_grad=True)
    matrices, x = data + data.mH, point(Grassmann(), 3, 6, 2, dtype=dtype, device=device)
    (solution,) = solved(lambda: traces(x, matrices), x).solution
    assert torch.equal(solution, x)
    exact = torch.linalg.eigh(matrices).eigenvectors[..., :2]
    same_gradients(projector(solution), projector(exact), data, 1e-3 if dtype == torch.float32 else 1e-6)


def rotation(y):
    u, _, vh = torch.linalg.svd(y)
    return torch.cat([u[..., :-1], u[..., -1:] * (u @ vh).det()[:, None, None]], -1) @ vh


@each_solver
@pytest.mark.parametrize(
    ("manifold", "shape", "dtype", "nearest"),
    [
        (Stiefel(), (5, 2), torch.complex128, polar),
        (geoopt.Stiefel(), (5, 2), torch.float64, polar),
        (SpecialOrthogonal(), (3, 3), torch.float64, rotation),
        (Oblique(), (4, 3), torch.float64, unit),
        (geoopt.Sphere(), (3,), torch.float64, unit),
        (Circle(), (4,), torch.complex128, torch.sgn),
    ],
)
def test_a_nearest_point_has_the_gradient_of_its_formula(solved, manifold, shape, dtype, nearest, device):
    target = torch.randn(2, *shape, dtype=dtype, device=device, requires_grad=True)
    x = geoopt.ManifoldParameter(torch.randn_like(target), manifold=manifold)
    same_gradients(solved(lambda: distances(x, target), x).solution[0], nearest(target), target)


@each_solver
@pytest.mark.parametrize(
    "manifold", [*(Quotient(metric=name) for name in METRICS), FixedRank(rows=5)], ids=str
)
def test_a_low_rank_approximation_has_the_gradient_of_svd(solved, manifold):
    data, is_square = randn(2, 5, 4).requires_grad_(), isinstance(manifold, Quotient)
    target, x = data @ data.mT if is_square else data, point(manifold, 2, 5 if is_square else 9, 2)

    def product(x):
        return x @ x.mT if is_square else x[:, :5] @ x[:, 5:].mT

    (solution,) = solved(lambda: distances(product(x), target), x).solution
    u, s, vh = torch.linalg.svd(target, full_matrices=False)
    same_gradients(product(solution), u[..., :2] * s[:, None, :2] @ vh[:, :2], data, 1e-5)
    with pytest.raises(RuntimeError, match="depends on which representative"):
        solution[0, 0, 0].backward()


@each_solver
def test_a_covariance_and_a_regression_have_the_gradient_of_solve(solved):
    inputs, targets, ridge = (one.requires_grad_() for one in (randn(2, 9, 3), randn(2, 9, 1), randn().exp()))
    x, weights, gram = point(PositiveDefinite(), 2, 3, 3), zeros(2, 3, 1), inputs.mT @ inputs

    def cost():
        fit = distances(inputs @ weights, targets) + ridge * distances(weights, 0)
        return fit + total(x * gram) - x.logdet()

    precision, fitted = solved(cost, [x, weights]).solution
    exact = torch.linalg.solve(gram + ridge * torch.eye(3), inputs.mT @ targets)
    same_gradients(precision @ fitted, torch.linalg.solve(gram, exact), (inputs, targets, ridge))


def test_generalized_eigenvectors_have_the_gradient_of_eigh():
    data, roots = randn(2, 5, 5).requires_grad_(), torch.arange(1.0, 6).double()
    matrices, x = data + data.mT, point(GeneralizedStiefel(roots.square().diag()), 2, 5, 1)
    exact = torch.linalg.eigh(matrices / roots.outer(roots)).eigenvectors[..., :1] / roots[:, None]
    same_gradients(projector(solved_each(lambda: traces(x, matrices), x).solution[0]), projector(exact), data)


@each_solver
@pytest.mark.parametrize("manifold", [geoopt.PoincareBall().double(), geoopt.Lorentz().double()], ids=str)
def test_a_hyperbolic_mean_passes_gradcheck(solved, manifold):
    points = manifold.expmap0(0.4 * randn(3, 2, 3) * torch.tensor([0, 1, 1]))
    x = geoopt.ManifoldParameter(points.mean(0), manifold=manifold)

    def mean(weights):
        return solved(lambda: weights @ manifold.dist(x, points).square(), x).solution[0]

    assert torch.autograd.gradcheck(mean, (1 + torch.rand(3).double()).requires_grad_(), eps=1e-4, atol=1e-4)


@each_method
def test_a_preconditioner_serves_the_backward_solve_too(method):
    curvatures, target, x = torch.logspace(0, 16, 50).double(), randn(50).requires_grad_(), zeros(50)
    result = minimize(
        lambda: curvatures @ (x - target).square(),
        x,
        method=method,
        preconditioner=lambda u: u / curvatures,
        differentiable=True,
    )
    same_gradients(result.solution[0], target, target)


@each_solver
def test_solves_with_one_parameter_can_be_chained_and_leave_it_as_it_was(solved):
    network, inputs, x = torch.nn.Linear(3, 3).double(), randn(2, 3), zeros(2, 3)
    target = exact = network(inputs)
    for _ in range(3):
        (target,) = solved(lambda: distances(x, target) + distances(x, 0), x).solution  # noqa: B023
    same_gradients(target, exact / 8, (network.weight, network.bias))
    target.sum().backward()
    assert (x.grad, x.is_leaf, x.requires_grad) == (None, True, True)
    with torch.no_grad():
        assert not solved(lambda: distances(x, exact), x).solution[0].requires_grad


def test_what_is_kept_does_not_grow_with_the_iterations():
    def graph_size(start):
        x = start.requires_grad_()
        result = minimize(lambda: scales @ (x - target).square(), x, differentiable=True)
        nodes = [result.solution[0].grad_fn]
        for node in nodes:
            nodes += [one for one, _ in node.next_functions if one is not None and one not in nodes]
        return result.iterations, len(nodes)

    scales, target = (
        torch.logspace(0, 2, 100_000).double(),
        randn(100_000).requires_grad_(),
    )  # 80 GB of Hessian
    (few, small), (many, large) = graph_size(target.detach().clone()), graph_size(randn(100_000))
    assert (few + 30 < many, small) == (True, large)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize("manifold", [None, Oblique(), Quotient()], ids=str)
def test_a_failed_problem_that_is_masked_spoils_no_gradient(fault, manifold):
    def gradients(data, mask):
        x = geoopt.ManifoldParameter(torch.ones_like(data), manifold=manifold)
        result = solved_each(lambda: total((x - data * shared).cosh() + (x - offsets[: len(x)]) ** 4), x)
        losses = distances(result.solution[0], data)[result.converged] if mask else result.solution[0]
        return torch.autograd.grad(losses.sum(), (shared, offsets))

    shared, offsets, data = randn().requires_grad_(), randn(4, 1, 1).requires_grad_(), randn(4, 3, 1)
    if manifold is not None and manifold.name == "Oblique":
        data = data.mT
    data[3] = fault
    for found, expected in zip(gradients(data, mask=True), gradients(data[:3], mask=True), strict=True):
        close(found, expected, 1e-7)
    with pytest.raises(RuntimeError, match=r'problem 3.*did not converge.*"non-finite".*result.converged'):
        gradients(data, mask=False)


@each_solver
@pytest.mark.parametrize("options", [{"max_iterations": 2}, {"tolerance": 0.5}], ids=str)
def test_an_unfinished_solve_has_no_gradient(solved, options):
    matrices, x = hermitian(2, 20).requires_grad_(), point(Oblique(dim=-2), 2, 20, 1)
    (solution,) = solved(lambda: traces(x, matrices), x, **options).solution
    with pytest.raises(RuntimeError, match="did not converge"):
        solution.sum().backward()


def singular_problems(dtype):
    data = torch.randn(2, 5, 5, dtype=dtype, requires_grad=True)
    tied, basis = torch.tensor([1, 2, 2, 3, 4], dtype=dtype), torch.linalg.qr(data).Q
    span, frame = point(Grassmann(), 2, 5, 2, dtype=dtype), point(Stiefel(), 2, 5, 2, dtype=dtype)
    x = torch.randn(2, 5, 2, dtype=dtype, requires_grad=True)
    return {
        "tied eigenvalues": (lambda: traces(span, basis * tied @ basis.mT), span),
        "a span on Stiefel": (lambda: traces(frame, data + data.mT), frame),
        "plain factors": (lambda: distances(projector(x), projector(data)), x),
        "too few equations": (lambda: distances(data[:, :3] @ x, 1), x),
        "quartic": (lambda: total((x - data[..., :2]) ** 4), x),
    }


@each_solver
@pytest.mark.parametrize("name", singular_problems(torch.float64))
def test_a_singular_hessian_is_named(solved, name, dtype):
    result = solved(*singular_problems(dtype)[name])
    assert torch.as_tensor(result.converged).all()
    with pytest.raises(RuntimeError, match="singular"):
        result.solution[0].square()[:, 0].sum().backward()


def test_a_singular_problem_that_is_not_used_does_no_harm():
    target, x, scales = randn(2, 2).requires_grad_(), zeros(2, 2), torch.tensor([[1, 1], [1, 0]])
    (solution,) = solved_each(lambda: total(scales * (x - target).square()), x).solution
    same_gradients(solution[0], target[0], target)


@each_solver
def test_what_would_be_wrong_is_refused(solved):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            ctx.y = y.detach()
            return y * y

        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.y * gradient

    target, x, span = randn(2, 4, 2).requires_grad_(), zeros(2, 4, 2), point(Grassmann(), 2, 4, 2)
    with pytest.raises(ValueError, match=r"autograd\.Function"):
        solved(lambda: total(Square.apply(x - target) + x * x), x)
    same_gradients(solved(lambda: distances(x, Square.apply(target)), x).solution[0], target**2, target)
    with pytest.raises(ValueError, match="is a view"):
        solved(lambda: distances(view, target), view := randn(16).view(2, 4, 2).requires_grad_())

    def half_detached():  # its value and its gradient are those of a square
        return total(2 * (x - target) * (y := (x - target).detach()) - y * y + x * x)

    for cost, params, loss, message in [
        (half_detached, x, torch.sum, "second derivative"),
        (lambda: -distances(span.mT @ target, 0), span, lambda y: y[:, 0, 0].sum(), "representative"),
        (lambda: distances(x, target), x, lambda y: (y * math.inf).sum(), "backward solve failed"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            loss(solved(cost, params).solution[0]).backward()
    with pytest.raises(RuntimeError, match="only a first derivative"):
        torch.autograd.grad(
            solved(lambda: distances(x, target), x).solution[0].sum(), target, create_graph=True
        )


class Ball(EmbeddedManifold):
    def projx(self, x):
        return self.radius * unit(x)

    def proju(self, x, u):
        return u - unit(x) * (unit(x) * u).sum(-1, keepdim=True)


@each_solver
def test_a_manifold_whose_tensors_need_a_gradient_is_refused(solved):
    own, mass = Ball(), torch.eye(3).double().requires_grad_()
    own.radius = torch.ones((), requires_grad=True)
    for manifold in (own, GeneralizedStiefel(2 * mass), geoopt.PoincareBall(learnable=True).double()):
        x = geoopt.ManifoldParameter(0.1 * randn(2, 3, 2), manifold=manifold)
        with pytest.raises(ValueError, match="tensors of its own that need a gradient"):
            solved(lambda: distances(x, 1), x)  # noqa: B023


@pytest.mark.parametrize("kind", ["equalities", "inequalities"])
def test_constraints_are_refused(kind):
    x = zeros(3)
    with pytest.raises(ValueError, match=f"cannot follow {kind}"):
        minimize(lambda: x @ x, x, differentiable=True, **{kind: lambda: 1 - x})


@pytest.mark.parametrize(
    "target",
    [
        lambda w, t: w / t,
        lambda w, t: (w * t).log(),
        lambda w, t: (t - 0.5) ** (w / 3),
        lambda w, t: w * t / (w * t).norm(dim=1, keepdim=True),
    ],
)
def test_a_pole_in_a_masked_problem_spoils_no_gradient(target, device):
    with device:
        w, t, x = (1 + torch.rand(3).double()).requires_grad_(), torch.tensor([[1.0], [0], [2]]), zeros(3, 3)
    result = solved_each(lambda: distances(x, target(w, t)), x)
    same_gradients(result.solution[0][result.has_gradient], target(w, t[::2]), w)


def test_the_values_of_a_batch_have_a_gradient_too():
    t, x = torch.tensor([2.0, 3, math.nan], dtype=torch.float64, requires_grad=True), zeros(3)
    result = solved_each(lambda: (x - t) ** 2 + x**2, x)
    same_gradients((result.value + result.solution[0])[:2], t[:2] ** 2 / 2 + t[:2] / 2, t)
    with pytest.raises(RuntimeError, match=r"problem 2.*did not converge"):
        result.value.sum().backward()


def test_the_mask_leaves_out_what_the_backward_solve_would_fail_on(dtype):
    digits = torch.linspace(1, 14 if dtype == torch.float64 else 7, 60).outer(torch.linspace(0, 1, 8))
    basis, t = torch.linalg.qr(randn(60, 8, 8)).Q, torch.randn(60, 8, 1, dtype=dtype, requires_grad=True)
    hessians, x = (basis * 10 ** -digits[:, None] @ basis.mT).to(dtype), zeros(60, 8, 1, dtype=dtype)
    result = solved_each(lambda: traces(x - t, hessians), x)
    result.solution[0][result.has_gradient].sum().backward()
    assert result.has_gradient[:20].all()
    close(t.grad[result.has_gradient], torch.ones_like(t)[result.has_gradient], 0.01)
