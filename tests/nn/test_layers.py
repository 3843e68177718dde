import copy
import pickle

import geoopt
import pytest
import torch
from sklearn.decomposition import PCA

import quotorch as qt
from tests.helpers import OPTIMIZERS, close, drift

LAYERS = [qt.nn.QuotientLinear, qt.nn.StiefelLinear]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("storage", [torch.float64, torch.bfloat16], ids=str)
def test_the_weight_has_torchs_shape_and_starts_on_its_manifold(kind, storage, device):
    layer = kind(12, 5, device=device, dtype=storage)
    for one in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(one.weight, geoopt.ManifoldParameter)
        assert (one.weight.shape, one.weight.dtype) == ((5, 12), storage)
        assert one.weight.is_contiguous()
        one.weight.manifold.assert_check_point_on_manifold(one.weight)


def test_stiefel_scale_and_bias():
    layer, inputs = qt.nn.StiefelLinear(6, 3, bias=True), torch.randn(2, 4, 6)
    layer.scale.data.normal_()
    layer.bias.data.normal_()
    close(layer(inputs), inputs @ layer.weight.T * layer.scale + layer.bias)
    assert list(qt.nn.StiefelLinear(6, 3).state_dict()) == ["weight", "scale"]
    assert list(qt.nn.StiefelLinear(6, 3, scale=False).state_dict()) == ["weight"]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("width", [4, 9])
@pytest.mark.parametrize(
    "optimizer", [*OPTIMIZERS, lambda params: geoopt.optim.RiemannianAdam(params, lr=0.01)]
)
def test_a_layer_moves_as_its_transposed_matrix(kind, width, optimizer, device):
    layer = kind(9, width, device=device, dtype=torch.float64)
    matrix = geoopt.ManifoldParameter(layer.weight.data.T.contiguous(), manifold=layer.weight.manifold.base)
    steps = optimizer([layer.weight, matrix])
    for gradient in torch.randn(4, width, 9, dtype=torch.float64, device=device):
        layer.weight.grad, matrix.grad = gradient.clone(), gradient.T.contiguous()
        steps.step()
    close(layer.weight.T, matrix)


def test_a_stiefel_layer_may_widen_and_a_quotient_layer_may_not():
    layer = qt.nn.StiefelLinear(3, 8)
    layer(torch.randn(5, 3)).square().sum().backward()
    qt.optim.RiemannianSGD(layer.parameters(), lr=0.1).step()
    assert drift(layer.weight) < 1e-6
    with pytest.raises(ValueError, match=r"cannot widen.* 3 to 8"):
        qt.nn.QuotientLinear(3, 8)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("samples", [8, 5000])
def test_pca_start_equals_scikit_learn(kind, samples, device):
    data = (torch.randn(samples, 10) @ torch.randn(10, 10) + 100).double().numpy()
    layer = kind(10, 4, device=device).init_pca_(data)
    close(layer.weight, PCA(4, svd_solver="full").fit(data).components_)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.randn(20, 9), r"\(20, 9\).*\(samples, 10\)"),
        (torch.randn(3, 10), "3 samples"),
        (torch.full((20, 10), torch.inf), "infinity"),
    ],
)
def test_pca_start_refuses_bad_data(data, message):
    with pytest.raises(ValueError, match=message):
        qt.nn.StiefelLinear(10, 4).init_pca_(data)


def test_options_reach_the_manifold():
    for stiefel, quotient, size in [
        (qt.nn.StiefelLinear, qt.nn.QuotientLinear, (4, 2)),
        (qt.nn.StiefelConv2d, qt.nn.QuotientConv2d, (4, 2, 1)),
    ]:
        assert stiefel(*size, retraction="cayley").weight.manifold.base.retraction == "cayley"
        assert quotient(*size, metric="euclidean").weight.manifold.base.metric == "euclidean"
