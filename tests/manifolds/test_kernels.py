"""Each kernel equals the formulas, and a formula that is overridden runs."""

import geoopt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quotorch as qt
from quotorch._geometry.manifold import EmbeddedManifold
from quotorch._geometry.steps import step_at, step_by_formulas
from quotorch.manifolds import Grassmann, Quotient, SpecialOrthogonal, Stiefel, _kernels
from quotorch.optim._stack import Stack
from tests.helpers import METRICS, OPTIMIZERS, close, conditioned, is_quotient

FRAMES = [
    Stiefel(),
    Stiefel(retraction="polar"),
    Stiefel(retraction="cayley"),
    Grassmann(),
    SpecialOrthogonal(),
]
CASES = [
    *((kernel, one) for kernel in ("CholeskyQR", "BlockedQR", "LapackQR", "BranchFreeQR") for one in FRAMES),
    *((kernel, Quotient()) for kernel in ("CholeskyDamping", "LapackDamping")),
    *(("UnitVectors", qt.manifolds.Oblique(dim=dim)) for dim in (-1, -2)),
    *(("DoublingProjection", Quotient(metric=metric)) for metric in METRICS),
]


@pytest.mark.parametrize(("name", "manifold"), CASES, ids=lambda one: str(one).replace(" manifold", ""))
@given(p=st.integers(2, 7), more=st.integers(0, 9), length=st.floats(1e-3, 3), seed=st.integers(0, 99))
def test_a_kernel_equals_the_formulas(name, manifold, device, dtype, p, more, length, seed):
    if name.startswith(("Lapack", "Unit")) and device.type != "cpu":
        pytest.skip("this kernel is for the CPU")
    torch.manual_seed(seed)
    shape = (p if isinstance(manifold, SpecialOrthogonal) else p + more, p)
    x = (
        conditioned(*shape, condition=4.0)
        if is_quotient(manifold)
        else manifold.projx(torch.randn(shape).double())
    )
    euclidean, projects = torch.randn(shape).double(), name == "DoublingProjection"
    laid = (x.mT.contiguous().mT if seed % 2 else x).to(device, dtype, copy=True)
    fast = getattr(_kernels, name)(manifold, laid, *[True] * projects)
    ends = []
    for step in (fast, step_by_formulas(manifold, x.clone(), projects=projects)):
        gradient = step.project_(step.gradient(euclidean.to(step.x), 0.1, projected=projects).clone())
        bending = (gradient * step.weingarten(gradient, euclidean.to(step.x))).sum().expand(shape)
        carried = gradient.clone()
        step.retract_(gradient, -length / 10, carried)
        ends.append(
            [gradient, step.x, *([] if is_quotient(manifold) else [bending, manifold.proju(step.x, carried)])]
        )
    close(torch.stack(ends[0]), torch.stack(ends[1]), 1e-4 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize(
    ("manifold", "shape", "name"),
    [
        (Stiefel(), (784, 20), "LapackQR"),
        (Grassmann(), (2, 64, 16), "CholeskyQR"),
        (Stiefel(), (1024, 128), "BlockedQR"),
        (Quotient(), (1024, 128), "CholeskyDamping"),
        (type("Renamed", (Stiefel,), {"name": "mine"})(), (9, 3), "LapackQR"),
    ],
)
def test_the_kernel_follows_the_shape(manifold, shape, name):
    assert type(step_at(manifold, torch.empty(shape))).__name__ == name


def spying(kind, name, where):
    calls = []

    def spy(self, *arguments):
        calls.append(name)
        return getattr(kind, name)(self, *arguments)

    manifold = type("Spy", (kind,), {name: spy} if where == "class" else {})()
    if where == "instance":
        setattr(manifold, name, lambda *arguments: spy(manifold, *arguments))
    return manifold, calls


@pytest.mark.parametrize("kind", [Stiefel, Grassmann, Quotient])
@pytest.mark.parametrize("name", ["retr", "proju", "egrad2rgrad", "transp"])
@pytest.mark.parametrize("where", ["class", "instance"])
def test_an_override_runs_in_every_step_and_in_minimize(kind, name, where):
    manifold, calls = spying(kind, name, where)
    layers = [qt.nn.constrain(torch.nn.Linear(6, 3, bias=False).double(), manifold) for _ in range(2)]
    for build in OPTIMIZERS[:2]:
        optimizer = build.values[0]([layer.weight for layer in layers])
        for _ in range(3):
            calls.clear()
            for layer in layers:
                layer.weight.grad = torch.randn(3, 6).double()
            optimizer.step()
            assert len(calls) >= 2
    calls.clear()
    weight, target = layers[0].weight, torch.tensor([3.0, 2, 1, 0, 0, 0]).diag()
    assert qt.optim.minimize(lambda: (weight.T @ weight - target).square().sum(), [weight]).converged
    assert len(calls) > 3 or name == "transp"  # the solvers transport nothing


@pytest.mark.parametrize("name", ["retr", "proju", "egrad2rgrad", "transp"])
def test_an_override_that_calls_the_quotients_own_formula_is_as_stable(name):
    start, gradient, steps = conditioned(12, 4, condition=1e4), torch.randn(12, 4).double(), []
    for manifold in (Quotient(), spying(Quotient, name, "class")[0]):
        point = geoopt.ManifoldParameter(start.clone(), manifold=manifold)
        point.grad = gradient
        qt.optim.RiemannianSGD([point], lr=0.1, momentum=0.9).step()
        steps.append(point.detach() - start)
    close(*steps, 1e-6, scale=steps[0].abs().max())


class UnitRows(EmbeddedManifold):
    __module__ = "quotorch.manifolds"

    def projx(self, x):
        return x / x.norm(dim=-1, keepdim=True)

    def proju(self, x, u):
        return u - x * (x * u).sum(-1, keepdim=True)


def test_a_new_manifold_needs_only_its_formulas():
    target = torch.randn(2, 5, 3).double()
    points = [geoopt.ManifoldParameter(torch.randn(5, 3).double(), manifold=UnitRows()) for _ in target]
    optimizer = qt.optim.RiemannianAdam(points)
    for _ in range(2):
        points[0].grad, points[1].grad = target
        optimizer.step()
    assert isinstance(optimizer._plans[0].members[0], Stack)
    assert qt.optim.minimize(
        lambda: -(torch.stack(points) * target).sum(), points, method="trust-region"
    ).converged
    close(torch.stack(points), torch.nn.functional.normalize(target, dim=-1), 1e-5)
    assert qt.verify.check_manifold(UnitRows(), (5, 3), steps=5)


@pytest.mark.parametrize("change", ["override", "data", "manifold", "state"])
def test_a_change_between_two_steps_is_seen(change):
    point = geoopt.ManifoldParameter(Stiefel().random(9, 3))
    optimizer, point.grad = qt.optim.RiemannianSGD([point], lr=0.1), torch.randn(9, 3)
    for _ in range(2):
        optimizer.step()
    if change == "override":
        point.manifold.retr = lambda x, u: Stiefel().retr(x, 2 * u)
    elif change == "manifold":
        point.manifold = Grassmann()
    elif change == "data":
        point.data = Stiefel().random(9, 3).data
    else:
        optimizer.state.clear()
        point.data.mul_(2)
    start = point.manifold.projx(point.detach().clone())
    optimizer.step()
    close(point, point.manifold.retr(start, -0.1 * point.manifold.proju(start, point.grad)))
