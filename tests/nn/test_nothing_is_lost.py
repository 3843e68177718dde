"""What would lose a constraint or a trained part in silence is made right, or refused before any change."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import quotorch as qt
from quotorch.manifolds import Stiefel
from tests.helpers import close, drift, model_drift, same_weights, small_model, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*moved far")
each_optimizer = pytest.mark.parametrize("kind", [optim.AdamW, qt.optim.RiemannianAdam])


def step(model, optimizer):
    def closure():
        optimizer.zero_grad()
        model(torch.randn(5, 4)).sin().sum().backward()

    optimizer.step(closure)


@each_optimizer
def test_a_checkpoint_far_off_the_manifold_loads_whole_and_is_not_trained(kind):
    model = small_model()
    optimizer = kind(model.parameters())
    state = copy.deepcopy(train(model, optimizer).state_dict()) | {"5.weight": torch.randn(8, 10)}
    with pytest.warns(UserWarning, match=r"checkpoint's 5\.weight is not on .*Stiefel"):
        model.load_state_dict(state)
    for rate in (0.0, 1e-3):  # a warm-up starts at zero
        optimizer.param_groups[0]["lr"] = rate
        with pytest.raises(ValueError, match=r"StiefelLinear was loaded far off.*constrain.*release"):
            train(model, optimizer, steps=1)
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)
    qt.nn.constrain(model[5], Stiefel())
    assert model_drift(train(model, optimizer)) < 2e-6


@each_optimizer
def test_a_rotated_weight_stays_when_the_model_is_thawed(kind):
    layer = copy.deepcopy(qt.nn.rotate(nn.Linear(4, 6))).requires_grad_(True)
    start, optimizer = layer.weight.detach().clone(), kind(layer.parameters(), lr=0.1)
    step(layer, optimizer)
    assert layer.weight.equal(start)
    assert not layer.rotation[0].equal(torch.eye(6))


@each_optimizer
def test_a_rotation_that_no_optimizer_holds_is_refused(kind):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    optimizer = kind(model.parameters())
    qt.nn.rotate(model, name="0.weight")
    with pytest.raises(ValueError, match=r"no optimizer holds the rotation of 0\.weight"):
        step(model, optimizer)
    second = kind([model[0].rotation])
    step(model, optimizer)
    step(model, second)
    assert not model[0].rotation[0].equal(torch.eye(6))


@each_optimizer
def test_a_rotation_that_the_model_skips_is_refused_and_an_unused_one_is_not(kind):
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.proj, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.proj(nn.functional.linear(x, self.qkv.weight))

    model = qt.nn.rotate(Reads(), name="*[jd].weight")
    assert not model.unused.weight.requires_grad
    step(model, kind(model.parameters()))
    qt.nn.rotate(model, name="qkv.weight")
    with pytest.raises(ValueError, match=r"qkv\.weight.*without calling"):
        step(model, kind(model.parameters()))


def test_a_conversion_keeps_the_rotation():
    layer, x = qt.nn.rotate(nn.Linear(4, 6)), torch.randn(5, 4)
    step(layer, optim.SGD(layer.parameters(), lr=0.1))
    converted = qt.nn.StiefelLinear.from_linear(layer)
    close(converted(x) @ converted(x).T, layer(x) @ layer(x).T)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("change", [lambda layer: qt.nn.constrain(layer, Stiefel()), qt.nn.rotate])
def test_weight_norm_is_refused_and_leaves_the_layer_whole(change):
    layer = change(nn.Linear(8, 4))
    before = dict(layer.named_parameters())
    with pytest.raises(ValueError, match="weight_norm"):
        nn.utils.weight_norm(layer)
    assert list(layer.named_parameters()) == list(before.items())


@pytest.mark.parametrize(
    ("layer", "name", "right"),
    [(nn.MultiheadAttention(12, 2), "in_proj_weight", 6), (nn.LSTM(4, 6), "weight_hh_l0", 4)],
)
def test_blocks_that_straddle_fused_parts_are_refused(layer, name, right):
    with pytest.raises(ValueError, match=f"straddle.*blocks={right}"):
        qt.nn.constrain(layer, Stiefel(), name=name, blocks=2)
    weight = getattr(qt.nn.constrain(layer, Stiefel(), name=name, blocks=right), name)
    assert drift(weight.unflatten(0, (right, -1))) < 1e-6


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.6)}], ids=["SWA", "EMA"])
def test_torchs_own_average_stays_on_the_manifold(options):
    model = small_model()
    optimizer, average = optim.Adam(model.parameters(), lr=0.02), AveragedModel(model, **options)
    ours = AveragedModel(model, avg_fn=qt.optim.averaging_fn(model, decay=0.6 if options else None))
    for _ in range(4):
        for one in (average, ours):
            one.update_parameters(model)
        train(model, optimizer, steps=1)
    assert model_drift(average.module) < 2e-6
    same_weights(average.module[:6], ours.module[:6], 2e-3)
    close(*(one.module[6].weight.T @ one.module[6].weight for one in (average, ours)), 0.01)


def test_a_16_bit_average_moves_as_far_as_a_wide_one_or_is_refused():
    layer = qt.nn.StiefelLinear(16, 4, dtype=torch.bfloat16)
    narrow, wide = (AveragedModel(layer, avg_fn=qt.optim.averaging_fn(layer, decay=0.999)) for _ in range(2))
    with pytest.raises(ValueError, match=r"16 bits.*float\(\)"):
        AveragedModel(layer).update_parameters(layer)
    for update in range(200):
        for one in (narrow, wide.float()):
            one.update_parameters(layer)
        if update == 0:
            layer.reset_parameters()
            layer.scale.data += 1
    close(narrow.module.scale.float(), wide.module.scale, 0.01)
    close(narrow.module.weight.float(), wide.module.weight, 0.01)


def test_a_load_hook_that_matches_state_by_name_is_obeyed():
    def by_name(optimizer, loaded):
        (saved,), (group,) = loaded["param_groups"], optimizer.param_groups
        places = dict(zip(saved["param_names"], saved["params"], strict=True))
        state = {new: loaded["state"][places[name]] for new, name in enumerate(group["param_names"])}
        return {"state": state, "param_groups": [saved | {"param_names": group["param_names"]}]}

    model = nn.Sequential(qt.nn.StiefelLinear(4, 4), qt.nn.StiefelLinear(4, 4))
    step(model, first := qt.optim.RiemannianAdam(model.named_parameters()))
    second = qt.optim.RiemannianAdam(list(model.named_parameters())[::-1])
    second.register_load_state_dict_pre_hook(by_name)
    second.load_state_dict(first.state_dict())
    for weight in model.parameters():
        torch.testing.assert_close(second.state[weight], first.state[weight], rtol=0, atol=0)
    before = copy.deepcopy(first.state_dict())
    step(model, second)
    torch.testing.assert_close(first.state_dict()["state"], before["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind", [qt.optim.RiemannianAdam, qt.optim.RiemannianSGD, qt.optim.RiemannianRMSprop]
)
def test_the_state_follows_a_model_that_is_converted(kind):
    twins = (model := small_model()), copy.deepcopy(model)
    for one, dtype in zip(twins, (torch.float64, torch.float32), strict=True):
        optimizer = kind(
            one.parameters(), **({"momentum": 0.5} if kind is qt.optim.RiemannianSGD else {"eps": 1e-3})
        )
        train(train(one, optimizer).to(dtype), optimizer)
    same_weights(twins[0].float(), twins[1], 1e-4)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_pruned_layer_is_not_released_without_its_rotation(name):
    layer = qt.nn.rotate(nn.Linear(4, 6))
    with torch.no_grad():
        prune.l1_unstructured(layer, name, 0.3)
    with pytest.raises(ValueError, match="pruned or parametrized"):
        qt.nn.release(layer)
