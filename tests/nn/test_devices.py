"""What the users of a GPU do around a constrained model: replicas, offloading, TF32 and two devices."""

import copy
import functools

import geoopt
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import quotorch as qt
from quotorch.manifolds import Stiefel
from tests.conftest import needs_cuda
from tests.helpers import close
from tests.nn.tiny_models import disturb, outputs, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*moved far")


def mixed_model(device="cpu"):
    layers = qt.nn.StiefelLinear(6, 5), qt.nn.rotate(nn.Linear(5, 4)), qt.nn.QuotientLinear(4, 3)
    return disturb(disturb(nn.Sequential(*layers), "rotation"), "scale").to(device)


def test_a_replica_of_data_parallel_computes_the_same_and_trains_the_model(device, monkeypatch):
    from torch.nn.parallel import replicate

    # Only the broadcast between GPUs is replaced. The replicas are built by torch.
    def broadcast(tensors, devices, *_, **__):
        return [[one.clone() for one in tensors] for _ in devices]

    monkeypatch.setitem(replicate.__globals__, "_get_device_index", lambda index, _: index)
    monkeypatch.setitem(replicate.__globals__, "_broadcast_coalesced_reshape", broadcast)
    model, x = mixed_model(device), torch.randn(7, 6, device=device)
    alone = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (model, alone)]
    for _ in range(2):
        halves = zip(replicate(model, [0, 1]), x.chunk(2), strict=True)
        torch.cat([replica(half) for replica, half in halves]).sin().sum().backward()
        alone(x).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close(model(x), alone(x))


def test_an_offloaded_model_computes_the_same_and_refuses_what_would_do_nothing(device, tmp_path):
    from accelerate import cpu_offload

    model, x = mixed_model(), torch.randn(7, 6)
    expected = model(x)
    close(cpu_offload(model, device)(x), expected)
    bert = disturb(qt.nn.rotate(tiny("bert"), name="*.query.weight"), "rotation")
    expected = outputs(bert)
    close(outputs(cpu_offload(bert, device)), expected)
    for refused in (
        lambda: qt.nn.constrain(bert, Stiefel(), name="*.key.weight"),
        lambda: qt.nn.rotate(bert, name="*.key.weight"),
        lambda: qt.nn.release(bert),
        lambda: bert.save_pretrained(tmp_path),
    ):
        with pytest.raises(ValueError, match="is offloaded"):
            refused()


@needs_cuda
@pytest.mark.parametrize("kind", [geoopt.PoincareBall, geoopt.Lorentz, Stiefel])
@pytest.mark.parametrize("ours", [False, True])
def test_a_checkpoint_and_an_average_may_lie_on_the_cpu(kind, ours):
    layer = nn.Linear(5, 4)
    layer.weight.data /= 4
    layer = qt.nn.constrain(layer, kind())
    saved = copy.deepcopy(layer.state_dict())
    layer.cuda().load_state_dict(saved)
    average = AveragedModel(layer, "cpu", avg_fn=qt.optim.averaging_fn(layer) if ours else None)
    optimizer = qt.optim.RiemannianAdam(layer.parameters(), lr=0.01)
    for _ in range(3):
        layer(torch.ones(5, device="cuda")).sum().backward()
        optimizer.step()
        average.update_parameters(layer)
    weight = average.module.weight
    assert weight.is_cpu
    assert weight.manifold.check_point_on_manifold(weight)
    assert 0 < torch.dist(weight, layer.weight.cpu()) < torch.dist(saved["weight"], layer.weight.cpu())


def test_the_checks_pass_a_right_model_under_tf32_and_leave_the_setting(device, request):
    products = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "tf32"
    layer, x, seen = qt.nn.QuotientLinear(16, 4, device=device), torch.randn(32, 16, device=device), set()

    def loss(layer):
        seen.add(products.fp32_precision)
        return (layer(x) @ layer(x).T).sin().mean()

    assert qt.verify.check_hessian(layer, loss)
    assert qt.verify.check_invariance(layer, loss)
    assert seen == {"ieee"}
    assert products.fp32_precision == "tf32"


@needs_cuda
@pytest.mark.parametrize(
    "build", [qt.nn.PrototypicalNetwork, lambda encoder: qt.nn.RelationNetwork(encoder, shape=4)]
)
def test_a_baseline_loss_takes_targets_on_the_cpu(build):
    network, distances, targets = build(nn.Identity()), torch.rand(6, 3), torch.arange(6) % 3
    close(network.baseline_loss(distances.cuda(), targets), network.baseline_loss(distances, targets))


@needs_cuda
@pytest.mark.parametrize("kind", [qt.optim.RiemannianAdam, qt.optim.RiemannianRMSprop])
def test_a_state_that_was_mapped_to_the_gpu_resumes_exactly(kind, tmp_path):
    def steps(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(4, device="cuda")).sin().sum().backward()
            optimizer.step()

    model = nn.Sequential(*(qt.nn.StiefelLinear(4, 4, device="cuda") for _ in range(3)))
    optimizer = kind(model.parameters())
    steps(model, optimizer)
    torch.save(optimizer.state_dict(), tmp_path / "state")
    other = copy.deepcopy(model)
    resumed = kind(other.parameters())
    resumed.load_state_dict(torch.load(tmp_path / "state", map_location="cuda"))
    steps(model, optimizer)
    steps(other, resumed)
    assert all(map(torch.equal, model.parameters(), other.parameters()))
