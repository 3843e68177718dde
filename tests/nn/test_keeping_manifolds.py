"""However torch copies, converts, replaces, lays out, saves or loads a model, it trains on as before."""

import contextlib
import copy
import io
import pickle

import geoopt
import pytest
import safetensors.torch
import scipy.linalg
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

import quotorch as qt
from tests.helpers import (
    close,
    drift,
    model_drift,
    orthonormal,
    same_weights,
    small_batch,
    small_model,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@contextlib.contextmanager
def future(setting):
    switch = getattr(torch.__future__, f"set_{setting}_module_params_on_conversion")
    switch(True)
    try:
        yield
    finally:
        switch(False)


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def loaded(target, source, **options):
    target.load_state_dict(saved_and_loaded(source.state_dict(), weights_only=True), **options)
    return target


def converted_under(setting, model):
    with future(setting):
        return loaded(small_model().double().float(), model)


def reassigned(model):
    for layer in (model[0], model[5]):
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    return model


def through_a_vector(model):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    return model


def through_safetensors(model):
    other = small_model()
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    return other


def called_functionally(model):
    torch.func.functional_call(model, {k: 2 * v for k, v in model.named_parameters()}, small_batch()[0])
    return model


def built_on_meta(model):
    with torch.device("meta"):
        empty = small_model()
    return loaded(empty.to_empty(device="cpu"), model)


WAYS = {
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": lambda model: saved_and_loaded(model, weights_only=False),
    "state_dict": lambda model: loaded(small_model(), model),
    "safetensors": through_safetensors,
    "assign": lambda model: loaded(small_model(device="meta"), model, assign=True),
    "assign to a copy": lambda model: loaded(pickle.loads(pickle.dumps(small_model())), model, assign=True),
    "to_empty": built_on_meta,
    "to meta and back": lambda model: loaded(small_model().to("meta").to_empty(device="cpu"), model),
    "dtype": lambda model: model.double().float(),
    "swap_tensors": lambda model: converted_under("swap", model),
    "overwrite": lambda model: converted_under("overwrite", model),
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
    "share_memory": lambda model: model.share_memory(),
    "setattr": reassigned,
    "vector_to_parameters": through_a_vector,
    "functional_call": called_functionally,
    "freeze and thaw": lambda model: model.requires_grad_(False).requires_grad_(),
}


def trained(model, kind=qt.optim.RiemannianSGD):
    return train(model, kind(model.parameters(), lr=0.1, momentum=0.9))


@pytest.mark.parametrize("way", WAYS)
def test_the_manifold_survives(way):
    model = small_model()
    torch.manual_seed(0)
    expected = trained(small_model())
    model = WAYS[way](model)
    kinds = [isinstance(parameter, geoopt.ManifoldParameter) for parameter in model.parameters()]
    assert sum(kinds) == 4
    same_weights(trained(model), expected)
    assert model_drift(model) < 2e-6


def test_an_optimizer_built_before_a_swap_still_sees_the_manifold():
    model = small_model()
    optimizer = qt.optim.RiemannianSGD(model.parameters(), lr=0.5)
    with future("swap"):
        model.double()
    assert model_drift(train(model, optimizer)) < 1e-6


def test_a_model_from_the_meta_device_can_be_initialized():
    model = small_model(device="meta").to_empty(device="cpu")
    for layer in model:
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    assert model_drift(trained(model)) < 2e-6


def test_a_weight_of_another_shape_is_constrained_or_refused():
    layer = qt.nn.constrain(nn.Embedding(6, 3), qt.manifolds.Stiefel())
    layer.weight = nn.Parameter(torch.randn(9, 3))
    layer(torch.arange(9)).sum().backward()
    qt.optim.RiemannianSGD(layer.parameters()).step()
    assert drift(layer.weight) < 1e-6
    with pytest.raises(ValueError, match="exceeds"):
        qt.nn.QuotientLinear(4, 2).weight = nn.Parameter(torch.randn(5, 4))


@pytest.mark.parametrize(
    "move",
    [
        lambda layer: prune.identity(layer, "weight"),
        lambda layer: nn.utils.parametrize.register_parametrization(layer, "weight", nn.Identity()),
    ],
    ids=["prune", "parametrize"],
)
def test_a_weight_that_torch_renames_keeps_its_manifold(move):
    layer = move(qt.nn.StiefelLinear(6, 3, scale=False))
    layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    assert [type(parameter) for parameter in layer.parameters()] == [geoopt.ManifoldParameter]


@pytest.mark.parametrize("tie_first", [True, False])
@pytest.mark.parametrize("way", ["as it is", "deepcopy", "pickle", "assign", "to_empty"])
def test_tied_weights(tie_first, way):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    if tie_first:
        model[1].weight = model[0].weight
    qt.nn.constrain(model[0], qt.manifolds.Stiefel())
    if not tie_first:
        model[1].weight = model[0].weight
    state = copy.deepcopy(model.state_dict())
    if way == "assign":  # torch makes two parameters of one storage
        model.load_state_dict(copy.deepcopy(state), assign=True)
    elif way == "to_empty":  # torch cuts the tie, and users make it again
        model.to("meta").to_empty(device="cpu")
        model[0].weight = model[1].weight
        model.load_state_dict(state)
    elif way != "as it is":
        model = WAYS[way](model)
    assert model[0].weight.data_ptr() == model[1].weight.data_ptr()
    model(torch.arange(9)).sin().sum().backward()
    qt.optim.RiemannianSGD(model.parameters(), lr=0.1).step()
    assert drift(model[1].weight) < 1e-6
    assert not torch.equal(model[0].weight, state["0.weight"])


def test_release_keeps_a_tie():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    model[1].weight = model[0].weight
    plain = qt.nn.release(qt.nn.constrain(model, qt.manifolds.Stiefel(), name="1.weight"))
    assert plain[0].weight is plain[1].weight


def test_a_16_bit_checkpoint_raises_no_alarm():
    assert model_drift(trained(loaded(small_model(), small_model().bfloat16()))) < 2e-6


@pytest.mark.parametrize("decay", [None, 0.6])
def test_an_average_stays_on_the_manifold_and_equals_torchs_elsewhere(decay):
    model = small_model()
    optimizer = qt.optim.RiemannianAdam(model.parameters(), lr=0.02)
    ours = AveragedModel(model, avg_fn=qt.optim.averaging_fn(model, decay=decay))
    stock = AveragedModel(model, avg_fn=decay and torch.optim.swa_utils.get_ema_avg_fn(decay))
    for _ in range(5):
        train(model, optimizer, steps=1)
        ours.update_parameters(model)
        stock.update_parameters(copy.deepcopy(model).requires_grad_(False))
    assert model_drift(ours.module) < 2e-6 < 1e-3 < model_drift(stock.module)
    close(ours.module[4].weight, stock.module[4].weight)
    close(ours.module[5].weight, torch.tensor(scipy.linalg.polar(stock.module[5].weight.detach())[0]), 1e-3)


def test_an_average_on_the_quotient_ignores_the_representative():
    layer = qt.nn.QuotientLinear(6, 3)
    average = AveragedModel(layer, avg_fn=qt.optim.averaging_fn(layer))
    average.update_parameters(layer)
    layer.weight.data = orthonormal(3, 3).float() @ layer.weight.data
    average.update_parameters(layer)
    close(average.module.weight.T @ average.module.weight, layer.weight.T @ layer.weight)


def test_a_run_under_torchs_adam_continues_under_ours():
    layer = nn.Linear(8, 3)
    layer(torch.randn(5, 8)).square().sum().backward()
    theirs = torch.optim.Adam(layer.parameters())
    theirs.step()
    ours = qt.optim.RiemannianAdam(qt.nn.constrain(layer, qt.manifolds.Stiefel()).parameters())
    ours.load_state_dict(theirs.state_dict())
    layer.weight.grad.zero_()
    ours.step()
    expected = 0.999 * theirs.state[layer.weight]["exp_avg_sq"].mean(0)
    close(ours.state[layer.weight]["exp_avg_sq"].flatten(), expected, scale=expected.max())


@pytest.mark.parametrize("swap", [lambda layer: layer.double(), lambda layer: loaded(layer, layer)])
def test_a_swapped_weight_is_tagged_again_before_anything_reads_it(swap):
    layer = qt.nn.constrain(nn.Linear(8, 4, bias=False), qt.manifolds.Stiefel())
    weight = layer.weight
    with future("swap"):
        swap(layer)
    assert isinstance(weight, geoopt.ManifoldParameter)


def test_the_last_constraint_on_a_tied_weight_holds():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = qt.nn.constrain(model[0], qt.manifolds.Quotient()).weight
    qt.nn.constrain(model[0], qt.manifolds.Stiefel())
    assert [layer.weight.manifold.name for layer in model] == ["Stiefel"] * 2


def test_all_holders_in_the_given_model_keep_the_manifold_when_a_tie_is_cut():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    qt.nn.constrain(model, qt.manifolds.Stiefel(), name="0.weight").to("meta").to_empty(device="cpu")
    assert [type(layer.weight) for layer in model] == [geoopt.ManifoldParameter] * 2
