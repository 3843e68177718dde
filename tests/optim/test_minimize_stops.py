"""How `minimize` stops, what it says, and what the parameters hold afterwards."""

import math

import geoopt
import pytest
import torch

import quotorch as qt
from quotorch.manifolds import Grassmann, Quotient, Stiefel
from quotorch.optim import minimize
from tests.helpers import close, drift
from tests.optim.problems import each_method, point, randn, symmetric


def eigenspace(dtype=torch.float64):
    matrix, x = symmetric(20).to(dtype), point(Grassmann(), 20, 3, dtype=dtype)
    return x, lambda: (x * (matrix @ x)).sum(), torch.linalg.eigvalsh(matrix.double())[:3].sum().item()


@each_method
def test_the_history_the_callback_and_the_limit(method, capsys):
    (x, cost, _), seen, calls = eigenspace(), [], []

    def counted():
        calls.append(None)
        return cost()

    def watch(step):
        assert step.value == cost().item()
        seen.append(step)

    start = cost().item()
    result = minimize(counted, x, method=method, max_iterations=3, callback=watch)
    assert (result.converged, result.status, result.iterations) == (False, "iterations", 3)
    assert "max_iterations" in result.reason
    assert result.history[1:] == tuple(seen)
    assert [step.iteration for step in result.history] == [0, 1, 2, 3]
    assert result.history[0].value == pytest.approx(start)
    assert (result.value, result.evaluations) == (seen[-1].value, len(calls))
    gradient = x.manifold.egrad2rgrad(x, torch.autograd.grad(cost(), x)[0])
    assert result.gradient_norm == pytest.approx(gradient.norm().item())
    assert capsys.readouterr() == ("", "")

    stopped = minimize(cost, x, method=method, callback=lambda step: step.iteration == 2, progress=True)
    assert (stopped.converged, stopped.status, stopped.iterations) == (False, "callback", 2)
    assert "2/1000" in capsys.readouterr().err


@each_method
def test_a_callback_that_moves_a_parameter_or_returns_a_count_changes_nothing(method):
    x = torch.nn.Parameter(torch.zeros(2).double())

    def meddle(_):
        with torch.no_grad():
            x.clamp_(max=1)
        return 7

    assert minimize(lambda: ((x - 3) ** 2 + (x - 3) ** 4).sum(), x, method=method, callback=meddle).converged
    close(x, [3.0, 3.0], 1e-6)
    assert minimize(lambda: x.exp().sum(), x, callback=lambda _: x.sum() < 6).status == "callback"


@each_method
def test_float32_follows_slopes_under_a_large_offset_and_far_from_zero(method):
    x = torch.nn.Parameter(torch.tensor([-1.2, 1]))
    minimize(lambda: 1e4 + 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, x, method=method)
    close(x, [1.0, 1.0], 1e-3)
    far = torch.nn.Parameter(torch.full((10_000,), 1e6))
    minimize(lambda: (far - 2e6).square().mean(), far, method=method)
    close(far, torch.full_like(far, 2e6), 1e-6)


@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.parametrize("method", ["lbfgs", "cg"])
def test_many_kinks_are_not_taken_for_rounding(method, seed):
    torch.manual_seed(seed)
    data, x = randn(40, 10), torch.nn.Parameter(torch.zeros(10).double())
    target = data @ randn(10)
    result = minimize(lambda: (data @ x - target).square().sum() + 20 * x.abs().sum(), x, method=method)
    assert result.status == "stalled"


@each_method
def test_a_solved_start_and_a_limit_of_zero_take_no_step(method):
    x, cost, _ = eigenspace()
    assert minimize(cost, x, method=method, max_iterations=0).status == "iterations"
    minimize(cost, x, tolerance=1e-9)
    again = minimize(cost, x, method=method, max_iterations=0, tolerance=1e-6)
    assert (again.converged, again.iterations) == (True, 0)
    again = minimize(cost, x, method=method)
    assert (again.converged, again.iterations <= 4) == (True, True)


@pytest.mark.slow
@each_method
def test_past_convergence_it_says_that_the_dtype_can_go_no_further(method, dtype):
    x, cost, least = eigenspace(dtype)
    for _ in range(2):  # the second starts at the limit
        result = minimize(cost, x, method=method, tolerance=0)
        assert (result.converged, result.status) == (False, "precision")
        assert f"{str(dtype).removeprefix('torch.')} can go no further" in result.reason
        assert ("use float64" in result.reason) == (dtype == torch.float32)
        assert result.iterations < 400
        assert result.gradient_norm < 200 * torch.finfo(dtype).eps  # far below the root of ε
        assert result.value == pytest.approx(least, rel=10 * torch.finfo(dtype).eps)


def test_slow_convergence_is_not_taken_for_the_end_of_precision():
    weights, x = torch.logspace(0, 4, 200).double(), randn(200).requires_grad_()
    result = minimize(lambda: 1e6 + (weights * x * x).sum(), x, tolerance=1e-9, max_iterations=5000)
    assert result.converged


@each_method
def test_a_cost_that_cancels_to_zero_is_solved_by_its_slopes(method):
    data, truth, x = 10 * randn(1000, 10), randn(10), randn(10).requires_grad_()
    gram = data.T @ data
    assert minimize(
        lambda: x @ gram @ x - 2 * truth @ gram @ x + truth @ gram @ truth, x, method=method
    ).converged


@each_method
@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_a_tiny_or_huge_float32_cost(method, scale):
    x, cost, least = eigenspace(torch.float32)
    assert minimize(lambda: scale * cost(), x, method=method, tolerance=1e-3 * scale).converged
    assert cost().item() == pytest.approx(least, rel=1e-5)


@each_method
@pytest.mark.parametrize("outside", [math.nan, math.inf, -math.inf, "only the gradient"])
def test_a_step_backs_off_from_what_is_not_finite(method, outside, dtype):
    x, met = torch.full((3,), 0.3, dtype=dtype, requires_grad=True), []

    def cost():
        if (x > 0).all():
            return (100 * x - x.log()).sum()
        met.append(None)
        return (0 * x).sqrt().sum() - 1e6 if isinstance(outside, str) else x.sum() * 0 + outside

    assert minimize(cost, x, method=method, tolerance=1e-3).converged
    close(x, torch.full((3,), 0.01), 1e-6)
    assert met


@each_method
@pytest.mark.parametrize(
    ("cost", "status", "words"),
    [
        (lambda x: x.sum(), "unbounded", "no lower bound"),
        (lambda x: -x.square().sum(), "unbounded", "no lower bound"),
        (lambda x: torch.where(x > 0.5, x, math.nan).sum(), "non-finite", "edge"),
        (lambda x: (torch.dropout(x, 0.3, True) + 1).square().sum(), "noisy", r"model.eval()"),
        (lambda x: (2 * x.detach() - x).square().sum(), "stalled", "wrong gradient"),
    ],
)
def test_a_problem_with_no_solution_is_not_called_solved(cost, status, words, method, dtype):
    x = (1 + torch.rand(40, dtype=dtype)).requires_grad_()
    result = minimize(lambda: cost(x), x, method=method)
    assert (result.converged, result.status) == (False, status)
    assert words in result.reason
    assert math.isfinite(result.value)
    assert x.isfinite().all()


@each_method
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("fatal", [2, 3, 7])
def test_after_an_exception_the_parameters_hold_the_best_point(method, error, fatal):
    (x, cost, _), shift, values = eigenspace(), torch.nn.Parameter(randn(2)), []

    def whole():
        return cost() + 30 * shift.square().sum()

    def failing():
        if len(values) + 1 == fatal:
            raise error
        values.append(whole().item())
        return whole()

    with pytest.raises(error):
        minimize(failing, [x, shift], method=method)
    assert whole().item() == min(values)
    assert drift(x) < 1e-14
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda x, y: x + y.sum(), r"shape \(5, 2\), which is no scalar"),
        (lambda x, y: (x.sum() + y.sum()).item(), "returned a float"),
        (lambda x, y: None, "returned a NoneType"),
        (lambda x, y: 1j * (x.sum() + y.sum()), r"must be a real number.*\.real"),
        (lambda x, y: x.sum() + y.sum() + math.nan, "nan at the start"),
        (
            lambda x, y: x.sum() + (0 * y).sqrt().sum(),
            r"gradient for parameter 1 of shape \(3,\) is not finite",
        ),
        (lambda x, y: x.sum(), r"does not depend on parameter 1 of shape \(3,\)"),
        (lambda x, y: (x.sum() + y.sum()).detach(), "does not depend on parameter 0"),
    ],
)
def test_a_bad_cost_is_explained_and_nothing_moves(cost, message):
    x, y = geoopt.ManifoldParameter(torch.randn(5, 2), manifold=Stiefel()), torch.nn.Parameter(torch.ones(3))
    before = x.detach().clone()
    with pytest.raises(ValueError, match=message):
        minimize(lambda: cost(x, y), [x, y])
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (lambda x: x, {"method": "newton"}, "'newton'.*'trust-region'"),
        (lambda x: x, {"tolerance": -1}, "tolerance is -1"),
        (lambda x: x, {"max_iterations": 1.5}, "max_iterations is 1.5"),
        (lambda x: x, {"memory": 0}, "memory is 0"),
        (lambda x: x, {"callback": 3}, "callback is a int"),
        (lambda x: [], {}, "no tensor that requires a gradient"),
        (lambda x: Stiefel().random(3, 2), {}, "ManifoldParameter"),
        (lambda x: 2 * x, {}, "computed from other tensors"),
        (lambda x: [{"params": [x]}], {}, "no groups"),
        (lambda x: torch.nn.Linear(2, 2), {}, r"model\.parameters\(\)"),
        (lambda x: [("x", x), *torch.nn.Linear(2, 2).named_parameters()], {}, "does not depend on weight"),
        (lambda x: torch.nn.Parameter(torch.full((2,), math.nan)), {}, "holds NaN"),
        (lambda x: geoopt.ManifoldParameter(torch.zeros(4, 2), Quotient()), {}, "rank-deficient"),
        (lambda x: geoopt.ManifoldParameter(1j * x.detach(), geoopt.Sphere()), {}, "is complex"),
        (lambda x: torch.nn.Parameter(torch.empty(2, device="meta")), {}, "meta device"),
    ],
)
def test_bad_arguments_are_explained(params, options, message):
    x = torch.nn.Parameter(torch.ones(2))
    with pytest.raises((ValueError, TypeError), match=message):
        minimize(lambda: x.square().sum(), params(x), **options)


def test_a_cost_without_second_derivatives_is_solved_by_differences():
    x, bags = randn(30, 2).requires_grad_(), torch.arange(30).view(5, 6)
    result = minimize(
        lambda: torch.nn.functional.embedding_bag(bags, x).square().sum(), x, method="trust-region"
    )
    assert (result.converged, result.value < 1e-20) == (True, True)


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("at_axes", [False, True])
def test_a_cost_that_sees_the_basis_of_a_subspace_is_refused(scale, at_axes):
    x, weights = point(Grassmann(), 6, 2), torch.arange(6.0)[:, None] * torch.tensor([1.0, 2.0])
    x.data = torch.eye(6, 2).double() if at_axes else x.data
    with pytest.raises(ValueError, match="use Stiefel"):
        minimize(lambda: scale * (weights * x * x).sum(), x)


@each_method
def test_an_off_manifold_start_no_grad_and_an_old_gradient(method):
    target, x = randn(8, 3), geoopt.ManifoldParameter(randn(8, 3), manifold=Stiefel())
    x.grad = torch.ones_like(x)
    with torch.no_grad():
        assert minimize(lambda: (x - target).square().sum(), x, method=method).converged
    close(x, Stiefel().projx(target), 1e-5)
    assert torch.equal(x.grad, torch.ones_like(x))


@pytest.mark.slow
@each_method
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16 weights", "autocast"])
def test_16_bit_arithmetic_goes_as_far_as_it_can(method, autocast):
    layer = qt.nn.StiefelLinear(8, 3, scale=False, dtype=torch.float32 if autocast else torch.bfloat16)
    goal, inputs = Stiefel().random(8, 3), torch.eye(8, dtype=layer.weight.dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        result = minimize(lambda: (layer(inputs) - goal).square().sum(), layer.parameters(), method=method)
    assert result.converged or "bfloat16 can go no further" in result.reason
    close(layer.weight, goal.T, 0.03)
    assert qt.verify.check_model(layer).passed
