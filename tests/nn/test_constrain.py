import geoopt
import pytest
import scipy.linalg
import torch
import torch.nn.utils.prune
from torch import nn

import quotorch as qt
from quotorch.manifolds import Quotient, Stiefel
from tests.helpers import close, drift, orthonormal, small_batch, small_model, train

# The layer, its weight's name, the matrices that the weight stands for, and an input.
LAYERS = {
    "linear": (lambda: nn.Linear(8, 3), "weight", (3, 8), lambda: [torch.randn(5, 8)]),
    "tall linear": (lambda: nn.Linear(3, 8), "weight", (8, 3), lambda: [torch.randn(5, 3)]),
    "conv1d": (lambda: nn.Conv1d(3, 4, 2), "weight", (4, 6), lambda: [torch.randn(2, 3, 5)]),
    "conv2d": (lambda: nn.Conv2d(4, 8, 3), "weight", (8, 36), lambda: [torch.randn(2, 4, 5, 5)]),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), "weight", (3, 16), lambda: [torch.randn(2, 2, 3, 3, 3)]),
    "grouped": (lambda: nn.Conv2d(4, 6, 2, groups=2), "weight", (2, 3, 8), lambda: [torch.randn(2, 4, 3, 3)]),
    "depthwise": (
        lambda: nn.Conv2d(4, 4, 3, groups=4),
        "weight",
        (4, 1, 9),
        lambda: [torch.randn(2, 4, 4, 4)],
    ),
    "transposed": (lambda: nn.ConvTranspose2d(3, 2, 2), "weight", (3, 8), lambda: [torch.randn(2, 3, 4, 4)]),
    "embedding": (lambda: nn.Embedding(9, 4), "weight", (9, 4), lambda: [torch.arange(5)]),
    "sparse": (lambda: nn.Embedding(9, 4, sparse=True), "weight", (9, 4), lambda: [torch.arange(5)]),
    "qkv": (lambda: nn.MultiheadAttention(4, 2), "in_proj_weight", (3, 4, 4), lambda: torch.randn(3, 5, 4)),
    "out": (lambda: nn.MultiheadAttention(4, 2), "out_proj.weight", (4, 4), lambda: torch.randn(3, 5, 4)),
    "recurrent": (lambda: nn.RNN(3, 4), "weight_hh_l0", (4, 4), lambda: [torch.randn(5, 3)]),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("optimizer", [qt.optim.RiemannianAdam, geoopt.optim.RiemannianSGD])
def test_a_constrained_weight_starts_nearest_and_stays_on_stiefel(kind, optimizer):
    build, name, blocks, inputs = LAYERS[kind]
    layer = build()
    weight, shapes = (
        layer.get_parameter(name),
        {key: value.shape for key, value in layer.state_dict().items()},
    )
    matrices = weight.detach().clone().reshape(-1, *blocks[-2:])
    assert qt.nn.constrain(layer, Stiefel(), name=name) is layer
    assert layer.get_parameter(name) is weight
    assert isinstance(weight, geoopt.ManifoldParameter)
    assert {key: value.shape for key, value in layer.state_dict().items()} == shapes
    nearest = torch.stack([torch.tensor(scipy.linalg.polar(matrix.double())[0]) for matrix in matrices])
    close(weight.reshape(nearest.shape), nearest)

    output = layer(*inputs())
    (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
    if optimizer is geoopt.optim.RiemannianSGD:  # it takes no sparse gradient
        weight.grad = weight.grad.to_dense()
    optimizer(layer.parameters(), lr=0.1).step()
    assert (weight.reshape(nearest.shape) - nearest).abs().max() > 1e-3
    assert drift(weight.reshape(blocks)) < 2e-6


def test_a_weight_on_its_manifold_is_left_bit_equal():
    layer = nn.Linear(8, 3)
    for manifold in (Quotient(), Stiefel()):
        before = layer.weight.detach().clone()
        assert torch.equal(qt.nn.constrain(layer, manifold).weight, before)
        layer.weight.data.copy_(orthonormal(8, 3).T)


def test_nearly_dead_filters_and_geoopts_manifolds_are_taken():
    layer = nn.Conv2d(3, 4, 3)
    layer.weight.data[0] *= 1e-9
    assert drift(qt.nn.constrain(layer, Stiefel()).weight.flatten(1)) < 1e-6
    close(qt.nn.constrain(nn.Linear(5, 3), geoopt.Sphere()).weight.norm(dim=1), torch.ones(3))


@pytest.mark.parametrize("kind", ["conv2d", "embedding"])
def test_the_quotient_rotates_the_outputs(kind):
    layer = qt.nn.constrain(LAYERS[kind][0]().double(), Quotient())
    weight = layer.weight.detach()
    skew = torch.randn(2, *[len(weight) if kind == "conv2d" else 4] * 2, dtype=torch.float64)[0]
    skew = skew - skew.T
    rotating = (skew @ weight.flatten(1)).view_as(weight) if kind == "conv2d" else weight @ skew
    close(layer.weight.proju(rotating), 0 * weight, 1e-10)


def zeroed():
    layer = nn.Linear(4, 2)
    nn.init.zeros_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("build", "manifold", "name", "message"),
    [
        (lambda: nn.Linear(3, 8), Quotient(), "weight", "cannot widen.* 3 to 8"),
        (lambda: nn.Conv2d(1, 16, 3), Quotient(), "weight", "cannot widen.* 9 to 16"),
        (lambda: nn.Embedding(3, 8), Quotient(), "weight", "cannot widen"),
        (lambda: nn.ConvTranspose2d(8, 2, 1), Quotient(), "weight", "no quotient"),
        (lambda: nn.LayerNorm(4), Stiefel(), "weight", r"weight \(4,\) of LayerNorm is no matrix"),
        (lambda: nn.Linear(3, 3), Stiefel(), "bias", "no matrix"),
        (lambda: nn.MultiheadAttention(4, 2), Stiefel(), "weight", "one of in_proj_weight, out_proj.weight"),
        (lambda: nn.LazyLinear(3), Stiefel(), "weight", "run one forward pass"),
        (lambda: nn.Embedding(8, 3, max_norm=1), Stiefel(), "weight", "max_norm"),
        (lambda: nn.Linear(4, 2, dtype=torch.cfloat), Quotient(), "weight", "complex"),
        (lambda: nn.Linear(3, 3, dtype=torch.cfloat), qt.manifolds.SpecialOrthogonal(), "weight", "complex"),
        (lambda: nn.Linear(4, 2), qt.manifolds.SpecialOrthogonal(), "weight", "a rotation is square"),
        (zeroed, Stiefel(), "weight", "rank-deficient"),
        (zeroed, Quotient(), "weight", "rank-deficient"),
        (zeroed, Stiefel, "weight", "give an instance"),
    ],
)
def test_a_senseless_constraint_is_refused_and_changes_nothing(build, manifold, name, message):
    layer = build()
    with pytest.raises((ValueError, TypeError), match=message):
        qt.nn.constrain(layer, manifold, name=name)
    assert not any(hasattr(parameter, "manifold") for parameter in layer.parameters())


def test_conv_layers_equal_a_stock_convolution_times_their_scale():
    options = {"stride": 2, "padding": 1, "padding_mode": "reflect", "groups": 2}
    ours, stock = qt.nn.StiefelConv2d(4, 6, 3, **options), nn.Conv2d(4, 6, 3, bias=False, **options)
    ours.scale.data.uniform_()
    stock.weight.data.copy_(ours.weight)
    x = torch.randn(2, 4, 7, 7)
    close(ours(x), stock(x) * ours.scale[:, None, None])
    assert isinstance(qt.nn.QuotientConv2d(4, 6, 3).weight.manifold.base, Quotient)


@pytest.mark.parametrize("shape", [(8, 3), (4, 4), (3, 8)])
@pytest.mark.parametrize("bias", [False, True])
def test_from_linear_keeps_distances_and_inner_products(shape, bias):
    linear, x = nn.Linear(*shape, bias=bias), torch.randn(20, shape[0])
    layer = qt.nn.StiefelLinear.from_linear(linear)
    close(layer(x) @ layer(x).T, linear(x) @ linear(x).T)
    assert drift(layer.weight) < 1e-6
    assert isinstance(layer.weight, geoopt.ManifoldParameter)


@pytest.fixture
def trained():
    model = small_model()
    return train(model, qt.optim.RiemannianAdam(model.parameters(), lr=0.05)).eval()


def test_release_gives_stock_modules_and_leaves_the_model(trained, tmp_path):
    plain, (x, _) = qt.nn.release(trained), small_batch()
    close(plain(x), trained(x))
    assert {type(parameter) for parameter in plain.parameters()} == {nn.Parameter}
    assert isinstance(trained[5].weight, geoopt.ManifoldParameter)
    torch.save(plain, tmp_path / "plain.pt")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "plain.pt")
    assert [name for name in names if "quotorch" in name or "geoopt" in name] == []


@pytest.mark.slow
def test_a_released_model_exports(trained, tmp_path):
    import onnxruntime

    x, _ = small_batch()
    program = torch.export.export(qt.nn.release(trained), (x,))
    close(program.module()(x), trained(x))
    torch.onnx.export(program, f=tmp_path / "model.onnx", input_names=["x"], verbose=False)
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    close(torch.tensor(output), trained(x))


def test_a_model_can_be_scripted_and_traced(trained):
    x, _ = small_batch()
    for converted in (torch.jit.script(trained), torch.fx.symbolic_trace(trained)):
        close(converted(x), trained(x))


def test_a_transformer_uses_a_layers_scale_or_refuses_it():
    block, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).eval(), torch.randn(2, 3, 8)
    block.linear1 = qt.nn.StiefelLinear(8, 16, bias=True)
    block.linear1.scale.data.uniform_(2, 3)
    expected = block(x)
    with torch.no_grad():
        close(block(x), expected)
    with pytest.raises(ValueError, match="scale=False"):
        block.self_attn.out_proj = qt.nn.StiefelLinear(8, 8)


def test_release_refuses_a_pruned_layer():
    layer = torch.nn.utils.prune.identity(qt.nn.StiefelLinear(8, 4), "weight")
    layer.weight = layer.weight.detach()
    with pytest.raises(ValueError, match="pruned"):
        qt.nn.release(layer)
