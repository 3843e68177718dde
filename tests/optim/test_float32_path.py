"""The step that a GPU takes: no float64, no eigendecomposition and no read, and right under TF32."""

import geoopt
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import quotorch as qt
from quotorch._torch import devices
from quotorch.manifolds import Grassmann, Quotient, SpecialOrthogonal, Stiefel
from quotorch.manifolds._kernels import cholesky_qr
from tests.helpers import METRICS, conditioned, drift, is_quotient

CASES = [
    pytest.param(Stiefel(), (40, 12), id="stiefel"),
    pytest.param(Stiefel(precision="mixed"), (2, 12, 12), id="mixed"),
    pytest.param(Grassmann(), (40, 12), id="grassmann"),
    pytest.param(SpecialOrthogonal(), (12, 12), id="rotation"),
    *(pytest.param(Quotient(metric=metric), (40, 12), id=metric) for metric in METRICS),
]
OPTIMIZERS = {
    "sgd": lambda points: qt.optim.RiemannianSGD(points, lr=0.02, momentum=0.9),
    "adam": lambda points: qt.optim.RiemannianAdam(points, lr=0.01),
    "rmsprop": lambda points: qt.optim.RiemannianRMSprop(points, lr=0.001),
}


class Traced(TorchDispatchMode):
    """Lists the operations and their dtypes. Products keep `bits` of their inputs' 23: TF32 keeps 10."""

    def __init__(self, bits=23):
        super().__init__()
        self.mask, self.names, self.dtypes = -(2 ** (23 - bits)), set(), set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if "mm" in operation.__name__ and arguments[0].dtype == torch.float32:
            cut = ((factor.view(torch.int32) & self.mask).view(torch.float32) for factor in arguments[-2:])
            arguments = (*arguments[:-2], *cut)
        result = operation(*arguments, **options or {})
        tensors = [one for one in tree_leaves((arguments, result)) if torch.is_tensor(one)]
        self.names.add(operation.overloadpacket.__name__)
        self.dtypes |= {one.dtype for one in tensors}
        return result


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch(precision="ieee"):
        for module in (devices, cholesky_qr):
            monkeypatch.setattr(module, "reads_are_free", lambda _: False)
        monkeypatch.setattr(devices, "_CPU_PRODUCTS", type("Products", (), {"fp32_precision": precision}))

    return switch


def started(manifold, start, name, gradient):
    """After the first step, which checks the start in float64."""
    point = geoopt.ManifoldParameter(start.clone(), manifold=manifold)
    optimizer, point.grad = OPTIMIZERS[name]([point]), gradient.to(start)
    optimizer.step()
    return point, optimizer


@pytest.mark.parametrize(("manifold", "shape"), CASES)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("bits", [23, 10], ids=["float32", "tf32"])
def test_it_equals_the_exact_step_with_nothing_that_a_gpu_does_badly(
    manifold, shape, name, bits, as_on_a_gpu
):
    start = (
        conditioned(*shape, condition=4.0) if is_quotient(manifold) else manifold.random(*shape).data.double()
    )
    first, *gradients = 0.1 * torch.randn(7, *shape)
    (exact, its_optimizer), (point, optimizer) = (
        started(manifold, one, name, first) for one in (start, start.float())
    )
    for exact.grad in (gradient.double() for gradient in gradients):
        its_optimizer.step()
    as_on_a_gpu("ieee" if bits == 23 else "tf32")
    with Traced(bits) as trace:
        for point.grad in gradients:
            optimizer.step()
    assert torch.float64 not in trace.dtypes
    algebra = {one.removeprefix("linalg_") for one in trace.names if "linalg" in one}
    assert algebra <= {"cholesky_ex", "solve_triangular", "vector_norm"}
    assert (point - exact).abs().max() < 2e-5
    assert is_quotient(manifold) or drift(point) < 5e-6


@pytest.mark.parametrize(("manifold", "shape"), CASES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_runs_on_tensors_that_have_no_values_to_read(manifold, shape, name, monkeypatch):
    monkeypatch.setattr(type(manifold), "check_point_on_manifold", lambda *_, **__: (True, None))
    with Traced() as trace:
        point, _ = started(manifold, torch.empty(shape, device="meta"), name, torch.empty(shape))
    assert point._version > 0
    assert torch.float64 not in trace.dtypes


@pytest.mark.parametrize(("manifold", "shape"), [*CASES[:4], (Quotient(), (40, 12))])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("size", [1e-30, 1e4, 1e20])
@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_any_finite_gradient_leaves_a_finite_point(manifold, shape, name, size, on_a_gpu, as_on_a_gpu):
    point, optimizer = started(manifold, Stiefel().random(*shape).data, name, torch.zeros(shape))
    if on_a_gpu:
        as_on_a_gpu()
    for gradient in (torch.randn(shape), torch.ones(shape), torch.randn(shape)):
        point.grad = size * gradient
        optimizer.step()
        assert point.isfinite().all()
        assert is_quotient(manifold) or drift(point) < 1e-5
