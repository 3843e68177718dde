"""`check_hessian` passes the Hessians that trust regions use, and catches wrong ones."""

import geoopt
import pytest
import torch

import quotorch as qt
from quotorch.manifolds import Stiefel
from quotorch.manifolds._kernels import CholeskyQR
from quotorch.verify import check_gradient, check_hessian
from tests.helpers import MANIFOLDS, conditioned, is_quotient, small_batch, small_model
from tests.manifolds.kinds import each_kind
from tests.optim.problems import GEOOPTS, symmetric


def quartic(matrix):
    """It sees a point x only through xxᴴ."""
    return lambda x: ((x @ x.mH) * matrix.to(x)).real.sum() + (x @ x.mH).abs().pow(4).sum()


def passes_with_slope_three(report):
    assert report.passed, report
    assert 2.7 < report.checks[0].curve.slope < 4.2  # 4 where the odd terms vanish


@pytest.mark.parametrize("manifold", [*MANIFOLDS, geoopt.Stiefel(), None], ids=str)
def test_real_matrices(manifold):
    x = conditioned(6, 3, condition=3.0 if is_quotient(manifold) else 1.0)
    passes_with_slope_three(check_hessian(x, quartic(symmetric(6)), manifold=manifold))


@pytest.mark.slow
@each_kind
def test_the_other_orthonormal_points(kind):
    x, weights, _ = kind.draw(5, 2)
    loss = (
        quartic(symmetric(5))
        if kind.manifold.name == "Grassmann"
        else lambda x: (weights * x).real.sin().sum()
    )
    passes_with_slope_three(check_hessian(x, loss, manifold=kind.manifold))
    assert check_gradient(x, loss, manifold=kind.manifold).passed


@pytest.mark.parametrize("name", GEOOPTS)
def test_geoopts_manifolds(name):
    x = GEOOPTS[name]()[0]
    weights = torch.randn_like(x)
    passes_with_slope_three(check_hessian(x, lambda x: (weights * x).sum().sin() + x.pow(3).sum()))


def test_no_step_reaches_the_edge_of_the_ball():
    x = torch.tensor([0.0, 0.6, 0.75], dtype=torch.float64)
    assert check_hessian(x, lambda x: (x - 0.3).square().sum(), manifold=geoopt.PoincareBall()).passed


def test_a_function_that_is_differentiable_only_once_is_caught():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(context, u):
            return 2 * context.saved_tensors[0] * u

    assert check_hessian(torch.rand(5).double(), lambda x: Square.apply(x).sum()).failures == ["x: slope"]


def test_a_model_is_checked_weight_by_weight_and_left_alone():
    model, inputs = small_model().double(), small_batch()[0].double()
    before = [one.clone() for one in model.parameters()]
    report = check_hessian(model, lambda model: model(inputs).square().mean())
    assert report.passed, report
    assert [row.name for row in report.checks[:2]] == ["0.weight: slope", "0.weight: symmetry"]
    assert all(map(torch.equal, before, model.parameters()))


def cube(second):
    """Σx³ with the right gradient, whose own derivative is ``second``."""

    class Gradient(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return 3 * x * x

        @staticmethod
        def backward(context, u):
            return second(*context.saved_tensors, u)

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.pow(3).sum()

        @staticmethod
        def backward(context, weight):
            return weight * Gradient.apply(*context.saved_tensors)

    return Cube.apply


@pytest.mark.parametrize(
    ("second", "failures"),
    [
        (lambda x, u: 6 * x * u, []),
        (lambda x, u: 5.9 * x * u, ["x: slope"]),
        (lambda x, u: 0 * u, ["x: slope"]),
        (lambda x, u: 6 * x * u + u.roll(1) - u.roll(-1), ["x: symmetry"]),
    ],
)
def test_a_wrong_second_derivative_is_caught(second, failures):
    x = 1 + torch.rand(10, dtype=torch.float64)
    assert check_gradient(x, cube(second)).passed
    assert check_hessian(x, cube(second)).failures == failures


def test_float32_does_not_pass_a_wrong_hessian():
    x = 1 + torch.rand(10)
    assert check_hessian(x, cube(lambda x, u: 6 * x * u)).failures == []
    assert not check_hessian(x, cube(lambda x, u: 5 * x * u)).passed


def test_a_hessian_without_the_manifolds_curvature_is_caught(monkeypatch):
    monkeypatch.setattr(CholeskyQR, "weingarten", lambda self, u, euclidean: 0 * u)
    row = check_hessian(Stiefel().random(6, 3, dtype=torch.float64), quartic(symmetric(6)))["x: slope"]
    assert row.verdict == "failed"
    assert row.curve.slope == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("seed", range(1, 4))
def test_a_kink_near_the_point_fails_no_right_hessian(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(qt.nn.StiefelLinear(20, 32), torch.nn.ReLU(), torch.nn.Linear(32, 5)).double()
    x, labels = torch.randn(256, 20).double(), torch.randint(5, (256,))
    report = qt.verify.check_hessian(model, lambda model: torch.nn.functional.cross_entropy(model(x), labels))
    assert "kink" in str(report) or report.passed
    assert "failed" not in str(report)
