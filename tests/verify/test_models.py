"""`check_gradient`, `check_invariance` and `check_model`."""

import copy
import math
import random

import geoopt
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import quotorch as qt
from quotorch.verify import check_gradient, check_invariance, check_manifold, check_model
from tests.helpers import MANIFOLDS, conditioned, is_quotient, orthonormal

LABELS = torch.arange(16) % 4


def network(head):
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), head)


def on_a_batch(criterion, *shape, dtype=torch.float32, device="cpu"):
    inputs = torch.randn(16, *(shape or (5,)), dtype=dtype, device=device)
    return lambda model: criterion(model(inputs), LABELS.to(device))


def verdicts(report):
    return [row.verdict for row in report.checks]


def scaled_backward(x, factor):
    return x.detach() + factor * (x - x.detach())


@pytest.mark.slow
@pytest.mark.parametrize("manifold", MANIFOLDS)
def test_a_right_gradient_passes_and_a_wrong_one_fails(manifold, dtype, device):
    x = conditioned(6, 3, condition=3) if is_quotient(manifold) else orthonormal(6, 3)
    x, target = x.to(device, dtype), torch.randn(6, 3, dtype=dtype, device=device)

    def loss(x):
        return (x * target).sin().sum()

    assert check_gradient(x, loss, manifold=manifold).passed
    assert check_gradient(x, lambda x: loss(scaled_backward(x, 1.1)), manifold=manifold).failures == ["x"]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: (x * x.detach()).sum(),
        lambda x: x.detach().square().sum(),
        lambda x: x[:-1].square().sum() + x[-1].detach().square().sum(),
        lambda x: (x - x.detach()).square().sum().sqrt(),
        lambda x: x.sum() * math.nan,
    ],
    ids=["half", "detached", "one row missing", "NaN gradient", "NaN loss"],
)
def test_broken_gradients_fail(loss, dtype):
    assert check_gradient(torch.randn(6, 3, dtype=dtype), loss).failures == ["x"]


@pytest.mark.slow
def test_kinks_and_jumps_raise_no_false_alarm(dtype):
    found = []
    for seed in range(4):
        model = network(qt.nn.StiefelLinear(8, 3)).to(dtype)  # orthonormal to float32's digits only
        found += verdicts(check_gradient(model, on_a_batch(qt.losses.TripletLoss(), dtype=dtype), seed=seed))
    assert "failed" not in found
    if dtype == torch.float64:  # one batch may hold an exact tie, where the loss truly jumps
        assert found.count("passed") >= 3


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0, 1.05, 1])
def test_a_miners_jumps_neither_hide_a_wrong_gradient_nor_fail_a_right_one(factor):
    found = set()
    for seed in range(8):
        torch.manual_seed(seed)
        model = nn.Sequential(qt.nn.StiefelLinear(10, 8), nn.ReLU(), qt.nn.StiefelLinear(8, 4))
        inputs, labels = torch.randn(32, 10), torch.arange(32) % 4

        def loss(model, inputs=inputs, labels=labels):
            return qt.losses.TripletLoss()(scaled_backward(model(inputs), factor), labels)

        found.update(verdicts(check_gradient(model, loss)))
    assert found - {"skipped"} == {"passed" if factor == 1 else "failed"}


def test_an_undecided_weight_keeps_the_report_from_passing_and_an_unused_one_does_not():
    model = nn.ParameterDict({"a": torch.ones(3), "b": torch.zeros(3)})
    assert check_gradient(model, lambda model: model["a"].square().sum()).passed
    report = check_gradient(model, lambda model: model["a"].square().sum() + model["b"].sign().sum())
    assert verdicts(report) == ["passed", "skipped"]
    assert not report.passed


def test_a_right_gradient_passes_at_a_minimum(dtype):
    assert check_gradient(torch.ones(5, dtype=dtype), lambda x: 1 + (x - 1).square().sum()).passed


def test_a_point_off_its_manifold_fails_and_a_constant_loss_does_not_pass():
    off = check_gradient(torch.randn(6, 3), torch.sum, manifold=qt.manifolds.Stiefel())
    assert "off its manifold" in off["x"].note
    for check in (check_gradient, check_invariance):
        report = check(torch.randn(6, 3), lambda x: 0 * x.sum() + 1)
        assert set(verdicts(report)) == {"skipped"}
        assert not report


@pytest.mark.parametrize("head", [nn.Linear, qt.nn.QuotientLinear, qt.nn.StiefelLinear])
def test_invariance_tells_a_metric_loss_from_a_classifier(head, dtype, device):
    model, place = network(head(8, 4)).to(device, dtype), {"dtype": dtype, "device": device}
    metric = on_a_batch(qt.losses.TripletLoss(), **place)
    assert verdicts(check_invariance(model, metric)) == ["passed"] * 3
    assert verdicts(check_invariance(model, on_a_batch(cross_entropy, **place))) == ["failed"] * 3


@pytest.mark.parametrize("weight", ["0", "0.weight", lambda model: model[0]])
def test_a_hidden_layer_is_not_invariant(weight):
    model = network(nn.Linear(8, 4))
    weight = weight(model) if callable(weight) else weight
    report = check_invariance(model, on_a_batch(qt.losses.NCALoss()), weight=weight)
    assert "0.weight: rotation" in report.failures
    assert report["0.weight: shape"].note == "a quotient layer cannot widen 5 to 8"


def test_a_loss_that_only_reflections_change():
    assert check_invariance(conditioned(3, 3, condition=2), torch.det).failures == ["x: reflection"]


def test_a_slight_asymmetry_under_a_large_constant():
    report = check_invariance(torch.randn(6, 3), lambda x: 1e6 + x.square().sum() + 0.05 * x[0, 0])
    assert report.failures == ["x: vertical gradient"]


def test_invariance_turns_the_outputs_of_convolutions_and_tables():
    convolution = nn.Sequential(nn.Conv2d(4, 4, 2, groups=2), nn.Flatten())
    assert check_invariance(convolution, on_a_batch(qt.losses.NCALoss(), 4, 3, 3)).passed
    table = nn.Embedding(16, 3)
    assert check_invariance(table, lambda model: qt.losses.NCALoss()(model(torch.arange(16)), LABELS)).passed
    assert not check_invariance(table, lambda model: model(torch.arange(16)).abs().sum()).passed


def test_checks_leave_the_model_and_the_random_state_alone():
    model = network(qt.nn.QuotientLinear(8, 4))
    batch_loss = on_a_batch(qt.losses.NCALoss())

    def loss(_):  # reaches the model by its closure, and draws from every generator
        return batch_loss(model) * (1 + random.random() + np.random.rand())

    def state():
        grads = [one.grad for one in model.parameters()]
        numbers = [*model.state_dict().values(), *grads, torch.get_rng_state()]
        return [one.tolist() for one in numbers], random.getstate(), np.random.get_state()[1].tolist()

    loss(model).backward()
    pending = loss(model)
    before, parameters = copy.deepcopy(state()), list(model.parameters())
    with torch.no_grad(), torch.autocast("cpu"):
        assert check_gradient(model, loss).passed
        assert check_invariance(model, loss).passed
        assert check_model(model).passed
        assert check_manifold(geoopt.Sphere(), (3,), dtype=torch.float32, steps=5).passed
    assert state() == before
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.training
    pending.backward()  # raises if a weight was written to


@pytest.mark.parametrize("check", [check_gradient, check_invariance])
def test_bad_arguments(check):
    model = nn.Linear(5, 3)
    loss = on_a_batch(qt.losses.NCALoss())
    with pytest.raises(ValueError, match="'head' is not in the model"):
        check(model, loss, weight="head")
    with pytest.raises(ValueError, match=r"the loss gave shape \(3, 5\)"):
        check(model, lambda model: model.weight)
    with pytest.raises(TypeError, match="give a model or a tensor"):
        check(loss, model)
    with pytest.raises(ValueError, match="float32 or float64 copy"):
        check(model.bfloat16(), loss)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32, torch.float64])
def test_check_model_lists_each_weight_and_its_distance(storage, device):
    place = {"dtype": storage, "device": device}
    model = nn.Sequential(
        qt.nn.StiefelLinear(6, 9, **place), nn.Linear(9, 9, **place), qt.nn.QuotientLinear(9, 3, **place)
    )
    report = check_model(model)
    assert [row.name for row in report.checks] == ["0.weight", "2.weight"]
    assert report.passed
    with torch.no_grad():
        model[0].weight.mul_(2)
        model[2].weight[0] = model[2].weight[1]
    report = check_model(model)
    assert report.failures == ["0.weight", "2.weight"]
    assert report["0.weight"].residual == pytest.approx(0.5, abs=0.01)
    assert "rank-deficient" in report["2.weight"].note


def test_check_model_allows_a_widened_weight_its_old_rounding():
    layer = qt.nn.StiefelLinear(9, 4).double()
    assert check_model(layer).passed
    assert not check_model(layer, tolerance=1e-9).passed


def test_check_model_sees_one_bad_row_among_many():
    layer = qt.nn.StiefelLinear(200, 100)
    layer.weight.data[0] *= 1.0005
    assert check_model(layer).failures == ["weight"]
    layer.weight.data[0] = math.nan
    assert "NaN" in check_model(layer)["weight"].note


def test_check_model_does_not_pass_what_it_cannot_check():
    for model in (nn.Linear(4, 2), qt.nn.StiefelLinear(4, 2).to("meta")):
        report = check_model(model)
        assert not report.passed
        assert str(report).endswith("1 skipped: nothing was checked")


def test_check_model_gathers_a_sharded_weight(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.Module()
        sharded = distribute_tensor(2 * orthonormal(6, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
        model.weight = nn.Parameter(sharded)
        model.weight.manifold = qt.manifolds.Stiefel()
        assert check_model(model)["weight"].residual == pytest.approx(0.5)
    finally:
        torch.distributed.destroy_process_group()
