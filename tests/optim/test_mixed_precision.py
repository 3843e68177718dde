"""`precision="mixed"`. Its bfloat16 path is forced, so that it is tested on any CPU."""

import copy
import io
import pickle

import geoopt
import pytest
import torch
from scipy.linalg import hadamard

import quotorch as qt
from quotorch.manifolds import Grassmann, SpecialOrthogonal, Stiefel, _kernels
from tests.helpers import drift

KINDS = [(Stiefel, (48, 8)), (Stiefel, (16, 16)), (Grassmann, (48, 8)), (SpecialOrthogonal, (16, 16))]
OPTIMIZERS = {
    "sgd": lambda points: qt.optim.RiemannianSGD(points, lr=1e-3, momentum=0.9),
    "adam": lambda points: qt.optim.RiemannianAdam(points, lr=5e-4),
    "rmsprop": lambda points: qt.optim.RiemannianRMSprop(points, lr=5e-5, momentum=0.5, centered=True),
}


@pytest.fixture
def exact_steps(monkeypatch):
    """Forces the bfloat16 path, and lists the steps that are exact all the same."""
    calls, retract = [], _kernels.CholeskyQR.retract_
    monkeypatch.setattr(_kernels, "has_fast_bfloat16", lambda: True)
    monkeypatch.setattr(_kernels, "LEAST_FOR_MIXING", 0)
    monkeypatch.setattr(_kernels.CholeskyQR, "retract_", lambda *all: calls.append(1) or retract(*all))
    return calls


def run(optimizer, gradients):
    for step in gradients:
        for point, gradient in zip(optimizer.param_groups[0]["params"], step, strict=True):
            point.grad = gradient
        optimizer.step()
    return torch.stack(optimizer.param_groups[0]["params"]).detach()


def points_at(starts, manifold):
    return [geoopt.ManifoldParameter(start.clone(), manifold=manifold) for start in starts]


@pytest.mark.parametrize(("kind", "shape"), KINDS)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("count", [1, 3], ids=["alone", "stacked"])
def test_it_follows_the_full_step_and_resumes_exactly(kind, shape, name, count, exact_steps):
    starts, gradients = kind().random(count, *shape).data, torch.randn(40, count, *shape) / 12
    mixed = OPTIMIZERS[name](points_at(starts, kind(precision="mixed")))
    halfway = run(mixed, gradients[:21])
    torch.save(mixed.state_dict(), saved := io.BytesIO())
    end = run(mixed, gradients[21:])
    assert 2 <= len(exact_steps) <= 12
    expected = run(OPTIMIZERS[name](points_at(starts.double(), kind())), gradients.double())
    assert 0 < (end - expected).norm() < 0.01 * (expected - starts).norm()
    resumed = OPTIMIZERS[name](points_at(halfway, kind(precision="mixed")))
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert torch.equal(run(resumed, gradients[21:]), end)


@pytest.mark.parametrize(("kind", "shape"), KINDS)
@pytest.mark.parametrize("gradient", ["noise", "constant", "mostly normal"])
def test_the_drift_is_bounded_at_every_step_of_any_length(kind, shape, gradient, exact_steps):
    (point,) = points_at(kind().random(1, *shape).data, kind(precision="mixed"))
    optimizer, worst = qt.optim.RiemannianSGD([point], momentum=0.9), 0.0
    constant = torch.randn(shape) / 6
    for rate in torch.logspace(-4, 1, 400).tolist():
        optimizer.param_groups[0]["lr"] = rate
        noise = torch.randn(shape) / 6
        point.grad = {"noise": noise, "constant": constant, "mostly normal": noise + 50 * point.data}[
            gradient
        ]
        optimizer.step()
        worst = max(worst, drift(point))
    assert 2e-6 < worst < 1e-4


@pytest.mark.parametrize(
    "start", [torch.tensor(hadamard(256)) / 16, torch.eye(256)], ids=["Hadamard", "identity"]
)
def test_the_drift_is_bounded_where_plain_roundings_would_all_agree(start, exact_steps):
    (point,) = points_at(start[None], Stiefel(precision="mixed"))
    optimizer = qt.optim.RiemannianSGD([point], lr=2e-3)
    point.grad = torch.ones(256, 256) if start.all() else torch.randn(256, 256) / 4
    for _ in range(16):
        optimizer.step()
        assert drift(point) < 7e-5
        assert point.manifold.check_point_on_manifold(point)
    assert len(exact_steps) < 16


@pytest.mark.parametrize("angle", [0.13, 0.2])
def test_the_drift_is_bounded_for_a_wide_turn_of_small_entries(angle, exact_steps):
    """Here rounding is harmless, and the error is in the terms that the correction leaves out."""
    (point,) = points_at(torch.eye(256)[None], Stiefel(precision="mixed"))
    optimizer, plane = (
        qt.optim.RiemannianSGD([point], lr=angle),
        torch.tensor(hadamard(256))[:, [0, 64]].float(),
    )
    for _ in range(16):
        point.grad = 2 * point.data @ plane[:, :1] @ plane[:, 1:].T / 256
        optimizer.step()
        assert drift(point) < 1e-4


@pytest.mark.parametrize("kind", [Stiefel, Grassmann])
def test_it_converges_as_closely_as_the_full_step(kind, exact_steps):
    truth, (point,) = (
        Stiefel().random(24, 4).data,
        points_at(kind().random(1, 24, 4).data, kind(precision="mixed")),
    )
    optimizer = qt.optim.RiemannianSGD([point], lr=0.1)
    for _ in range(200):
        point.grad = -2 * (truth @ (truth.T @ point.data) + point.data)
        optimizer.step()
    assert (point - truth @ (truth.T @ point)).norm() < 1e-5


def test_a_layers_rotation_can_be_mixed(exact_steps):
    layer = torch.nn.Linear(8, 8)
    qt.nn.rotate(layer)
    qt.nn.constrain(layer, SpecialOrthogonal(precision="mixed"), name="rotation", batched=True)
    layer(torch.randn(4, 8)).sin().sum().backward()
    qt.optim.RiemannianSGD(layer.parameters(), lr=1e-4).step()
    assert not exact_steps
    assert not torch.equal(layer.rotation[0], torch.eye(8))


def test_the_check_of_a_manifold_runs_it(exact_steps, monkeypatch):
    def report():
        return qt.verify.check_manifold(Stiefel(precision="mixed"), (12, 4), dtype=torch.float32, steps=20)

    assert (report().passed, report()["kernel"].note) == (True, "MixedPrecision")
    monkeypatch.setattr(
        _kernels.MixedPrecision, "_moved_cheaply", lambda self, u, length, _: abs(length) < 0.1
    )
    assert report().failures == ["kernel"]


def test_it_finds_the_leading_eigenvectors_in_a_layer_and_stays_there(exact_steps):
    layer, samples = torch.nn.Linear(24, 4, bias=False), torch.randn(24, 24)
    qt.nn.constrain(layer, Grassmann(precision="mixed"))
    optimizer, losses = qt.optim.RiemannianSGD(layer.parameters(), lr=1e-3, momentum=0.8), []
    for _ in range(500):
        optimizer.zero_grad()
        (loss := -layer(samples).square().sum()).backward()
        optimizer.step()
        losses.append(loss.item())
    least = -float(torch.linalg.svdvals(samples)[:4].square().sum())
    assert losses[300:] == pytest.approx([least] * 200, rel=2e-4)
    assert len(exact_steps) < 200


def test_without_the_instructions_it_is_the_full_step(monkeypatch):
    monkeypatch.setattr(_kernels, "has_fast_bfloat16", lambda: False)
    starts, gradients = Stiefel().random(1, 300, 128).data, torch.randn(3, 1, 300, 128)
    ends = [
        run(OPTIMIZERS["sgd"](points_at(starts, Stiefel(precision=one))), gradients)
        for one in ("full", "mixed")
    ]
    assert torch.equal(*ends)


def test_minimize_keeps_its_full_precision(exact_steps):
    (point,), samples = (
        points_at(Stiefel().random(1, 12, 3).data, Stiefel(precision="mixed")),
        torch.randn(12, 3),
    )
    assert qt.optim.minimize(lambda: (point * samples).sum(), [point], tolerance=1e-5).converged
    assert drift(point) < 1e-6


def test_the_option_is_checked_and_kept():
    with pytest.raises(ValueError, match="precision"):
        Grassmann(precision="half")
    with pytest.raises(ValueError, match="needs the retraction 'qr'"):
        Stiefel(retraction="polar", precision="mixed")
    mixed = Stiefel(precision="mixed")
    assert (
        pickle.loads(pickle.dumps(mixed))._stacking_key()
        == copy.deepcopy(mixed)._stacking_key()
        != Stiefel()._stacking_key()
    )


def test_a_narrow_weight_recovers_from_nan_once_good_weights_are_loaded():
    layer = qt.nn.StiefelLinear(8, 3, dtype=torch.bfloat16)
    good, optimizer = copy.deepcopy(layer.state_dict()), qt.optim.RiemannianSGD([layer.weight], lr=0.01)
    for value in (torch.nan, 0.1):
        layer.load_state_dict(good)
        layer.weight.grad = torch.full_like(layer.weight, value)
        optimizer.step()
    assert drift(layer.weight) < 0.02
