"""`check_manifold` catches each fault that is planted in a manifold."""

import math

import geoopt
import pytest
import torch

import quotorch as qt
from quotorch._geometry.steps import QuotientStep
from quotorch._geometry.weights import WeightManifold
from quotorch.manifolds import Quotient, Stiefel
from quotorch.manifolds._kernels import CholeskyDamping, CholeskyQR, LapackDamping, LapackQR
from tests.verify.helpers import Globe, Grassmann, check, check_only, faulty


def unfixed_qr(y):
    return torch.linalg.qr(y).Q


def _wrong_sign(self, x, u):
    return -Quotient.proj_vertical(self, x, u)


def _other_metric(self, x, u):
    return self.proju(x, u @ (x.mT @ x))


def _drop_a_direction(self, x, u):
    lost = Globe.proju(self, x, torch.ones_like(x))
    u = Globe.proju(self, x, u)
    return u - lost * (lost * u).sum() / (lost * lost).sum()


def _saddle(self, x, u, v=None, *, keepdim=False):
    product = u * (u if v is None else v)
    return product.sum(-1) - 3 * product[..., 0]


FAULTS = {
    "Sylvester sign": (faulty(Quotient, proj_vertical=_wrong_sign), (5, 3), "horizontal vs vertical"),
    "QR sign": (faulty(Stiefel, retr=lambda _, x, u: unfixed_qr(x + u)), (5, 3), "retraction at zero"),
    "QR sign, at points from that QR": (
        faulty(geoopt.EuclideanStiefel, retr=lambda _, x, u: unfixed_qr(x + u)),
        (5, 1),
        "retraction first order",
    ),
    "small projection": (faulty(Stiefel, proju=Grassmann.proju), (5, 2), "projection rank"),
    "small projection, quotient": (
        faulty(Quotient, proj_vertical=lambda _, x, u: x @ torch.linalg.pinv(x) @ u),
        (5, 2),
        "projection rank",
    ),
    "small projection, user's": (faulty(Globe, proju=_drop_a_direction), (6,), "projection rank"),
    "gradient of another metric": (faulty(Quotient, egrad2rgrad=_other_metric), (5, 3), "gradient"),
    "no projection in transport": (
        faulty(Stiefel, transp=lambda _, x, y, v: v),
        (5, 3),
        "transport tangency",
    ),
    "no projection in transport, user's": (
        faulty(Globe, transp=lambda _, x, y, v: v),
        (5,),
        "transport tangency",
    ),
}
MORE_FAULTS = {
    "membership": faulty(Globe, random=lambda _, *size, **options: torch.full(size, 2.0, **options)),
    "tangency": faulty(geoopt.Sphere, proju=lambda _, x, u: u),
    "metric symmetry": faulty(
        Globe, inner=lambda _, x, u, v=None: u @ ((w := u if v is None else v) + w.roll(1))
    ),
    "metric positivity": faulty(Globe, inner=_saddle),
    "projection idempotent": faulty(Globe, proju=lambda self, x, u: 0.9 * Globe.proju(self, x, u)),
    "projection self-adjoint": faulty(Globe, proju=lambda _, x, u: u - x**3 * (x @ u) / (x**4).sum()),
    "retraction membership": faulty(Globe, retr=lambda _, x, u: x + u),
    "retraction first order": faulty(Globe, retr=lambda self, x, u: self.projx(x + 1.01 * u)),
    "transport at zero": faulty(Globe, transp=lambda _, x, y, v: 0 * v),
    "transport linearity": faulty(Globe, transp=lambda self, x, y, v: self.proju(y, v) / v.norm()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_caught(fault, dtype):
    manifold, shape, name = FAULTS[fault]
    report = check_only(name, manifold, shape, dtype=dtype)
    assert not report.passed
    assert report[name].residual > 3 * report[name].tolerance, report  # measured: no crash stands in


@pytest.mark.parametrize("name", MORE_FAULTS)
def test_the_other_checks_can_fail_too(name):
    row = check_only(name, MORE_FAULTS[name], (40,))[name]
    assert row.verdict == "failed"
    assert row.residual > row.tolerance


def _never_retracts(self, direction, length, *carried):
    self.x.add_(direction * length)


def _forgets_momentum(self, direction, length, *carried):
    QuotientStep.retract_(self, direction, length)
    for vector in carried:
        vector.zero_()


@pytest.mark.parametrize(
    ("base", "kernel", "method", "fault"),
    [
        (Stiefel, CholeskyQR, "retract_", _never_retracts),
        (Stiefel, CholeskyQR, "retract_", lambda *_: None),
        (Stiefel, LapackQR, "project_", lambda _, u: u),
        (Stiefel, CholeskyQR, "gradient", lambda _, u, *more, **options: u.mul_(1.5)),
        (Quotient, CholeskyDamping, "retract_", _forgets_momentum),
        (Quotient, LapackDamping, "_damped", lambda _, u: u),
    ],
)
def test_a_faulty_kernel_is_caught(base, kernel, method, fault, dtype, monkeypatch):
    monkeypatch.setattr(kernel, method, fault)
    assert check_only("kernel", base(), dtype=dtype).failures == ["kernel"]
    assert check_only("kernel", WeightManifold(base(), (3, 2, 2)), (3, 2, 2), dtype=dtype).failures == [
        "kernel"
    ]


def _exact_gradient(self, x, u):
    gradient = self._times_inverse_metric(x, u)
    return gradient - self.proj_vertical(x, gradient)


def _half_damped(self, x, gradient):
    return Quotient.damped_inverse_metric(self, x, gradient / 2)


@pytest.mark.parametrize(
    ("name", "manifold"),
    [
        ("damped gradient", faulty(Quotient, damped_inverse_metric=lambda *_: lambda u: u)),
        ("damped gradient", faulty(Quotient, damped_inverse_metric=_half_damped)),
        ("second moment", faulty(Stiefel, second_moment=lambda _, x, u: -u * u)),
    ],
)
def test_a_faulty_formula_of_the_optimizers_is_caught(name, manifold, dtype):
    assert check_only(name, manifold, dtype=dtype).failures == [name]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20, 4), (5, 3)])
def test_the_exact_gradient_is_right_in_every_check_but_explodes_at_rank_loss(shape, dtype):
    report = check(faulty(Quotient, egrad2rgrad=_exact_gradient), shape, dtype=dtype)
    assert report.failures == ["rank loss"]
    assert report["rank loss"].residual > 100 * report["rank loss"].tolerance


@pytest.mark.slow
@pytest.mark.parametrize("near", [0, 1e-6, 1e-3])
@pytest.mark.parametrize("factor", [0, -1, 0.9])
def test_a_transport_that_is_right_only_at_zero_is_caught(factor, near, dtype):
    def transp(self, x, y, v):
        return self.proju(y, v) * (1 if (x - y).norm() <= near + 4 * torch.finfo(dtype).eps else factor)

    assert check(faulty(Globe, transp=transp), (6,), dtype=dtype).failures == ["transport continuity"]


@pytest.mark.parametrize("square", [lambda u: -7 * u * u, torch.zeros_like, torch.abs, lambda u: u[1:] ** 2])
def test_a_faulty_component_inner_is_caught(square):
    manifold = faulty(Globe, component_inner=lambda _, x, u, v=None: square(u))
    assert check(manifold, (6,)).failures == ["component inner"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manifold", "shape", "options"),
    [
        (Grassmann(), (128, 16), {}),
        (Grassmann(), (128, 16), {"dimension": 128 * 16 - 136}),
        (Grassmann(), (600, 16), {"dimension": 600 * 16 - 136}),
        (FAULTS["small projection, quotient"][0], (600, 2), {}),
        (faulty(Globe, proju=_drop_a_direction), (100_000,), {}),
        (faulty(Globe, proju=lambda _, x, u: u), (2000,), {}),
    ],
)
def test_a_wrong_rank_is_caught_at_any_size(manifold, shape, options, dtype):
    row = check_only("projection rank", manifold, shape, dtype=dtype, **options)["projection rank"]
    assert row.residual > row.tolerance


def test_drift_adds_up_what_one_step_hides():
    leaky = faulty(Globe, retr=lambda self, x, u: self.projx(x + u) * x.norm() * (1 + 2e-6))
    assert check(leaky, (5,), dtype=torch.float32, steps=300).failures == ["drift"]


def test_the_qr_sign_is_caught_when_projx_shares_the_fault():
    both = faulty(
        geoopt.EuclideanStiefel, projx=lambda _, x: unfixed_qr(x), retr=lambda _, x, u: unfixed_qr(x + u)
    )
    report = check(both)
    assert report["retraction at zero"].residual > 1
    assert "`retr` jumps" in report["drift"].note


def test_a_metric_that_depends_on_the_representative_is_caught():
    manifold = faulty(Quotient, inner=lambda self, x, *us: Quotient.inner(self, x, *us) * (1 + x[0, 0] ** 2))
    row = check_only("group invariance", manifold)["group invariance"]
    assert row.note == "the representative matters to `inner`"


@pytest.mark.parametrize(
    ("method", "body", "name", "cause"),
    [
        ("proju", lambda *_: 1 / 0, "tangency", "`proju` raised ZeroDivisionError: division by zero"),
        ("retr", lambda _, x, u: x * math.nan, "drift", "`retr` gave NaN"),
        ("inner", lambda _, x, *us: x.sum() * math.nan, "metric positivity", "`inner` gave NaN"),
        ("egrad2rgrad", lambda _, x, u: u[1:], "gradient", "shape (4,)"),
        ("transp", lambda *_: None, "transport at zero", "`transp` gave NoneType"),
        ("projx", lambda *_: [][0], "membership", "`projx` raised IndexError"),
    ],
)
def test_nan_and_exceptions_are_failures_with_their_cause(method, body, name, cause):
    report = check(faulty(Globe, **{method: body}), (5,))
    assert name in report.failures
    assert cause in report[name].note


@pytest.mark.parametrize(
    ("method", "fault", "words"),
    [
        ("proju", lambda _, x, u: u - x * (x * u).sum(-1, keepdim=True) / 2, "`proju` leaves a vector"),
        ("egrad2rgrad", lambda self, x, u: 2 * self.proju(x, u), "`egrad2rgrad` is 2 times"),
        ("retr", lambda self, x, u: self.projx(x + u / 2), "`retr` goes 0.5 times as far"),
        ("expmap", lambda self, x, u: self.projx(x + 3 * u), "`expmap` starts off"),
        ("logmap", lambda self, x, y: 2 * self.proju(x, y), "`logmap` does not undo"),
        ("dist", lambda _, x, y, keepdim=False: (x - y).norm(), "`dist` differs"),
    ],
)
def test_the_first_line_names_the_method_at_fault(method, fault, words):
    report = check(faulty(qt.manifolds.Oblique, **{method: fault}))
    assert not report
    assert words in str(report).splitlines()[0]


def test_a_right_loss_passes_on_several_points_of_the_poincare_ball():
    points = geoopt.ManifoldParameter(torch.randn(7, 3).double() / 5, manifold=geoopt.PoincareBall().double())
    assert qt.verify.check_gradient(points, lambda x: x.sin().sum())
