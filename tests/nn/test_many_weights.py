"""Patterns, blocks, the size of a move, and rotations."""

import copy
import io
import pickle
import warnings

import geoopt
import pytest
import scipy.linalg
import torch
from torch import nn

import quotorch as qt
from quotorch.manifolds import Quotient, SpecialOrthogonal, Stiefel
from tests.helpers import close, drift, orthonormal
from tests.nn.tiny_models import constrained

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def attention(layers=3):
    return nn.ModuleList(
        nn.ModuleDict({"query": nn.Linear(4, 4), "key": nn.Linear(4, 4)}) for _ in range(layers)
    )


def stack(*shape):
    return nn.ParameterDict({"weight": torch.randn(shape)})


def test_a_pattern_constrains_each_match_and_nothing_else():
    model = qt.nn.constrain(attention(), Stiefel(), name="*.query.weight")
    assert list(constrained(model)) == ["0.query.weight", "1.query.weight", "2.query.weight"]
    assert max(map(drift, constrained(model).values())) < 1e-6
    assert list(constrained(qt.nn.constrain(attention()[0], Stiefel(), name="*.key.weight"))) == [
        "key.weight"
    ]


def test_a_pattern_without_a_match_lists_near_names():
    with pytest.raises(ValueError, match=r"one of (\d\.key\.weight, ){6}…"):
        qt.nn.constrain(attention(8), Stiefel(), name="*.keys.weight")


def test_one_bad_match_leaves_the_whole_model_as_it_was():
    model = attention()
    nn.init.zeros_(model[2].query.weight)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"2\.query\.weight .*rank-deficient"):
        qt.nn.constrain(model, Stiefel(), name="*.query.weight")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not constrained(model)


# The layer, the options, and the weight's matrices, cut here and not by the library.
BLOCKS = {
    "fused": (lambda: nn.Linear(4, 12), {"blocks": 3}, lambda w: w.chunk(3)),
    "gates": (lambda: nn.LSTM(3, 5), {"name": "weight_hh_l0", "blocks": 4}, lambda w: w.chunk(4)),
    "heads": (
        lambda: nn.MultiheadAttention(4, 2),
        {"name": "in_proj_weight", "blocks": 6},
        lambda w: w.chunk(6),
    ),
    "filters": (lambda: nn.Conv1d(4, 8, 3, groups=2), {"blocks": 4}, lambda w: w.flatten(1).chunk(4)),
    "upsampling": (lambda: nn.ConvTranspose1d(7, 4, 2), {"blocks": 2}, lambda w: w.flatten(1).chunk(2, 1)),
    "table": (lambda: nn.Embedding(9, 6), {"blocks": 2}, lambda w: w.chunk(2, 1)),
    "stack": (lambda: stack(3, 20, 8), {"batched": True}, lambda w: w.unbind()),
    "stack by blocks": (lambda: stack(3, 20, 8), {"blocks": 3}, lambda w: w.unbind()),
    "fused experts": (
        lambda: stack(2, 2, 6, 4),
        {"batched": True, "blocks": 2},
        lambda w: w.reshape(8, 3, 4),
    ),
    "no stack": (lambda: stack(3, 20, 8), {}, lambda w: [w.flatten(1)]),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_each_block_starts_nearest_and_trains_as_a_parameter_of_its_own(kind):
    build, options, cut = BLOCKS[kind]
    layer = build()
    weight = layer.get_parameter(options.get("name", "weight"))
    nearest = [torch.tensor(scipy.linalg.polar(block)[0]) for block in cut(weight.detach())]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if isinstance(layer, nn.ParameterDict) else "error", ".*moved far")
        qt.nn.constrain(layer, Stiefel(), **options)
    close(torch.stack(list(cut(weight))), torch.stack(nearest))

    def tall(block):
        return block.T if len(block) <= block.shape[1] else block

    apart = [geoopt.ManifoldParameter(tall(block).clone(), manifold=Stiefel()) for block in nearest]
    optimizer = qt.optim.RiemannianAdam([weight, *apart], lr=0.05)
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        for point, gradient in zip(apart, cut(weight.grad), strict=True):
            point.grad = tall(gradient).clone()
        optimizer.step()
    close(torch.stack([tall(block) for block in cut(weight)]), torch.stack(apart))


@pytest.mark.parametrize(
    ("layer", "blocks", "message"),
    [
        (nn.Linear(4, 8), 3, "8 outputs"),
        (nn.Linear(4, 8), 0, "at least 1"),
        (nn.Conv1d(4, 6, 1, groups=2), 3, "multiple"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(layer, blocks, message):
    with pytest.raises(ValueError, match=message):
        qt.nn.constrain(layer, Stiefel(), blocks=blocks)


def test_a_move_is_listed_and_a_far_one_is_warned_of():
    model = attention(2)
    for layer, size in zip(model, (1.05, 4.0), strict=True):
        layer.query.weight.data = size * orthonormal(4, 4).float()
    qt.nn.constrain(model, Stiefel(), name="0.query.weight")
    with pytest.warns(UserWarning, match=r"1\.query\.weight of ModuleList moved far .* 75% of its norm"):
        qt.nn.constrain(model, Stiefel(), name="1.query.weight", blocks=2)
    report = qt.verify.check_model(model)
    assert "moved 4.8%" in report["0.query.weight"].note
    assert "2 blocks, moved 75.0%" in report["1.query.weight"].note


def test_a_convolution_is_warned_of_only_once_it_looks_trained():
    fresh, trained = nn.Conv2d(16, 32, 3), nn.Conv2d(16, 32, 3)
    noise = nn.init.kaiming_normal_(fresh.weight, mode="fan_out").detach()
    trained.weight.data = noise**3 * noise.norm() / (noise**3).norm()
    assert qt.nn.constrain(fresh, Stiefel()).weight.manifold.moved > 0.1
    with pytest.warns(UserWarning, match="moved far"):
        qt.nn.constrain(trained, Stiefel())


@pytest.mark.parametrize("side", [2, 500])  # the large one moves by less than a tenth
def test_a_reflection_is_not_made_a_rotation_in_silence(side):
    layer = nn.Linear(side, side)
    layer.weight.data = torch.block_diag(
        torch.tensor([[0.7, 0.51**0.5], [0.51**0.5, -0.7]]), torch.eye(side - 2)
    )
    with pytest.warns(UserWarning, match="reflection"):
        qt.nn.constrain(layer, SpecialOrthogonal())
    close(torch.linalg.det(layer.weight), 1.0, 1e-3)


@pytest.mark.parametrize("garbage", [[0.0, 0.0], [1.0, torch.nan], [1.0, 3e30], [1e-41, 1.0]])
def test_check_model_catches_an_uninitialized_scale(garbage):
    model = nn.Sequential(qt.nn.StiefelLinear(4, 2))
    model[0].scale.data = torch.tensor([-3.0, 0.0])
    assert qt.verify.check_model(model)
    model[0].scale.data = torch.tensor(garbage)
    assert qt.verify.check_model(model)["0.scale"].verdict == "failed"


def test_a_manifolds_own_tensors_follow_the_model(device):
    layer = qt.nn.constrain(nn.Embedding(5, 3), manifold := geoopt.Lorentz(k=2.0)).to(device).double()
    assert (manifold.k.dtype, manifold.k.device.type) == (torch.float64, device.type)
    assert layer.bfloat16().weight.manifold.base.k.dtype == torch.float32
    layer.to("meta").to_empty(device="cpu")
    assert (manifold.k.item(), list(layer.state_dict())) == (2.0, ["weight"])


def test_geoopts_sparse_adam_steps_as_on_its_own_parameter():
    layer = qt.nn.constrain(nn.Embedding(9, 4, sparse=True), geoopt.Sphere())
    start, rows = layer.weight.detach().clone(), torch.tensor([1, 4, 4])
    theirs = geoopt.ManifoldParameter(start.clone(), manifold=geoopt.Sphere())
    for weight in (layer.weight, theirs):
        nn.functional.embedding(rows, weight, sparse=True).sin().sum().backward()
        geoopt.optim.SparseRiemannianAdam([weight], lr=0.1).step()
    close(layer.weight, theirs)
    close(layer.weight.norm(dim=1), torch.ones(9))
    assert (layer.weight != start).any(1).nonzero().flatten().tolist() == [1, 4]


ROTATED = {
    "linear": (lambda: nn.Linear(3, 6), lambda: torch.randn(5, 3), lambda w: w),
    "conv": (lambda: nn.Conv2d(2, 6, 2), lambda: torch.randn(5, 2, 3, 3), lambda w: w.flatten(1)),
    "table": (lambda: nn.Embedding(7, 6), lambda: torch.arange(5), lambda w: w.T),
}


@pytest.mark.parametrize("kind", ROTATED)
def test_a_rotation_keeps_the_outputs_then_the_spectrum_and_is_folded_back(kind):
    build, draw, matrix = ROTATED[kind]
    stock, x = build(), draw()
    layer = qt.nn.rotate(copy.deepcopy(stock), blocks=2)
    assert torch.equal(layer(x), stock(x))
    layer = pickle.loads(pickle.dumps(layer))
    layer(x).sin().sum().backward()
    qt.optim.RiemannianAdam(layer.parameters(), lr=0.2).step()
    plain = qt.nn.release(layer)
    close(plain(x), layer(x))
    assert b"quotorch" not in pickle.dumps(plain)
    assert list(plain.state_dict()) == list(stock.state_dict())
    assert (plain.weight - stock.weight).abs().max() > 0.01
    for new, old in zip(matrix(plain.weight).chunk(2), matrix(stock.weight).chunk(2), strict=True):
        close(new.T @ new, old.T @ old)

    resumed = qt.nn.rotate(stock, blocks=2)
    resumed.load_state_dict(plain.state_dict())
    close(resumed.rotation, layer.rotation, 1e-4)
    close(resumed(x), layer(x))
    resumed.load_state_dict((other := build()).state_dict())
    close(resumed(x), other(x))


def tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("build", "name", "message"),
    [
        (tied, "0.weight", "is tied"),
        (lambda: nn.MultiheadAttention(4, 2), "out_proj.weight", "cannot be rotated"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), "*.weight", "cannot be rotated"),
        (lambda: qt.nn.StiefelLinear(4, 2), "weight", "constrained"),
    ],
)
def test_a_rotation_that_would_be_wrong_is_refused(build, name, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        qt.nn.rotate(model, name=name)
    assert not any("rotation" in key for key in model.state_dict())


def state_of(kind, manifold):
    layer = qt.nn.constrain(nn.Linear(6, 3), manifold)
    layer(torch.randn(2, 6)).sum().backward()
    optimizer = kind(layer.parameters(), lr=0.1)
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("manifold", [Stiefel(), Quotient()], ids=str)
def test_optimizer_state_for_a_lost_constraint_is_named_at_the_load(manifold):
    plain = nn.Linear(6, 3)
    named = rf"weight \(3, 6\) of Linear on {manifold.name}.*restore"
    with pytest.warns(UserWarning, match=named):
        qt.optim.RiemannianSGD(plain.parameters()).load_state_dict(state_of(qt.optim.RiemannianSGD, manifold))
    for kind in (qt.optim.RiemannianAdam, qt.optim.RiemannianRMSprop):
        with pytest.raises(ValueError, match=named):
            kind(plain.parameters()).load_state_dict(state := state_of(kind, manifold))
        with pytest.raises(ValueError, match=r"shape \(3, 6\).*restore"):
            kind(plain.parameters()).load_state_dict(dict(state))  # as the first release saved it
    theirs = torch.optim.AdamW(plain.parameters())
    theirs.load_state_dict(state_of(qt.optim.RiemannianAdam, manifold))
    with pytest.raises(ValueError, match="state of a constrained weight"):
        theirs.step()


def test_optimizer_state_has_only_torchs_keys_which_distributed_checkpoints_demand():
    assert set(state_of(qt.optim.RiemannianSGD, Stiefel())) == {"state", "param_groups"}
