"""Matrix products as convolutions, which are forced here so that any CPU tests them."""

import geoopt
import pytest
import torch

import quotorch as qt
from quotorch._torch import devices, products
from tests.helpers import close, drift

LAYOUTS = {
    "rows": lambda a: a,
    "columns": lambda a: a.T.contiguous().T,
    "a slice": lambda a: a.repeat(1, 2)[:, : a.shape[1]],
    "strided": lambda a: a.repeat_interleave(2, 1)[:, ::2],
}


@pytest.fixture
def convolving(monkeypatch):
    """Switches them on, and gives the list that counts them."""
    calls = []

    def switch():
        monkeypatch.setattr(products, "convolutions_are_faster", lambda _: not calls.append(None))
        monkeypatch.setattr(products, "_LEAST_WORK", 0)
        return calls

    return switch


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_it_is_the_product_in_any_layout(left, right):
    a, b = torch.randn(150, 170), torch.randn(170, 130)
    close(products.convolved(LAYOUTS[left](a), LAYOUTS[right](b)), a.double() @ b.double(), 1e-6)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize(
    "manifold", [qt.manifolds.Stiefel(), qt.manifolds.Grassmann(), qt.manifolds.Quotient()]
)
def test_steps_equal_those_in_float64(manifold, layout, convolving):
    start, gradients = torch.linalg.qr(torch.randn(400, 300)).Q, torch.randn(3, 400, 300) / 20
    calls, ends = convolving(), []
    for dtype in (torch.float32, torch.float64):
        point = geoopt.ManifoldParameter(
            LAYOUTS[layout](start.contiguous()).to(dtype, copy=True), manifold=manifold
        )
        optimizer = qt.optim.RiemannianSGD([point], lr=0.02, momentum=0.9)
        for gradient in gradients:
            point.grad = gradient.to(dtype)
            optimizer.step()
        ends.append(point)
    assert calls
    close(*ends, 2e-6)
    assert isinstance(manifold, qt.manifolds.Quotient) or drift(ends[0]) < 2e-6


def test_scores_are_the_same(convolving):
    x, labels = torch.randn(400, 130), torch.arange(400) // 20
    expected, calls = qt.evaluation.retrieval(x, labels), convolving()
    assert qt.evaluation.retrieval(x, labels) == expected
    assert calls


def test_rounded_convolutions_are_not_used(monkeypatch):
    monkeypatch.setattr(devices, "_cpu_abilities", lambda: {"cpu_name": "AMD EPYC", "avx512_f": True})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert devices.convolutions_are_faster(torch.ones(1)) == torch.backends.mkl.is_available()
    convolutions = torch.backends.mkldnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "bf16"
    try:
        assert not devices.convolutions_are_faster(torch.ones(1))
    finally:
        convolutions.fp32_precision = before
