"""Optimizers that know no manifolds keep ours, with nothing to call."""

import copy

import geoopt
import pytest
import torch
from torch import nn, optim

import quotorch as qt
from quotorch.manifolds import Oblique, Quotient, Stiefel
from tests.helpers import close, drift, model_drift, same_weights, small_batch, small_model, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TORCHS = {
    "SGD": lambda weights: optim.SGD(weights, lr=0.05, momentum=0.9),
    "AdamW": lambda weights: optim.AdamW(weights, lr=0.03),
    "fused AdamW": lambda weights: optim.AdamW(weights, lr=0.03, fused=True),
    "Muon": lambda weights: optim.Muon(weights, lr=0.1),
    "Adafactor": lambda weights: optim.Adafactor(weights, lr=0.3),
    "Adam with coupled decay": lambda weights: optim.Adam(weights, lr=0.03, weight_decay=1.0),
}


def stiefel_layer(device="cpu"):
    return qt.nn.constrain(nn.Linear(32, 8, bias=False, device=device), Stiefel())


def fit(layer, optimizer, target, steps):
    for step in steps:
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1 - step / 200)
        optimizer.zero_grad()
        (-(layer.weight * target).sum()).backward()
        optimizer.step()


def backward(model, seed=0):
    inputs, labels = small_batch(seed=seed)
    loss = qt.losses.NCALoss()(model(inputs.to(next(model.parameters()))), labels)
    loss.backward()
    return loss


@pytest.fixture
def twins():
    return (model := small_model()), copy.deepcopy(model)


@pytest.mark.parametrize("kind", TORCHS)
def test_a_procrustes_problem_is_solved_on_the_manifold_and_resumes_exactly(kind, device):
    layer, resumed, target = stiefel_layer(device), stiefel_layer(device), torch.randn(8, 32, device=device)
    first, second = TORCHS[kind](layer.parameters()), TORCHS[kind](resumed.parameters())
    fit(layer, first, target, range(180))
    resumed.load_state_dict(layer.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for pair in [(layer, first), (resumed, second)]:
        fit(*pair, target, range(180, 200))
    assert (layer.weight * target).sum() > 0.999 * torch.linalg.svdvals(target).sum()
    assert drift(layer.weight) < 1e-5
    assert torch.equal(layer.weight, resumed.weight)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    "manifold", [Stiefel(), Quotient(), Oblique(dim=-2), geoopt.PoincareBall(), geoopt.Lorentz()], ids=str
)
def test_plain_sgd_takes_our_step_and_leaves_the_gradient(manifold, maximize):
    layer = nn.Linear(6, 3, dtype=torch.float64)
    twins = qt.nn.constrain(layer, copy.deepcopy(manifold)), copy.deepcopy(layer)
    inputs = torch.randn(4, 6, dtype=torch.float64)
    for one, kind in zip(twins, (optim.SGD, qt.optim.RiemannianSGD), strict=True):
        optimizer = kind(one.parameters(), lr=0.02, weight_decay=0.3, maximize=maximize)
        for _ in range(3):
            optimizer.zero_grad()
            one(inputs).sin().sum().backward()
            grad, values = one.weight.grad, one.weight.grad.clone()
            optimizer.step()
            assert one.weight.grad is grad
            assert torch.equal(grad, values)
    same_weights(*twins, 1e-10)


def test_a_closure_gives_the_same_step(twins):
    optimizer = optim.AdamW(twins[0].parameters(), lr=0.01)
    for seed, by_name in enumerate([True, False, True]):

        def closure(seed=seed):
            optimizer.zero_grad(set_to_none=False)
            return backward(twins[0], seed)

        assert (optimizer.step(closure=closure) if by_name else optimizer.step(closure)) > 0
    same_weights(twins[0], train(twins[1], optim.AdamW(twins[1].parameters(), lr=0.01)), 0)


@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler_changes_nothing_and_an_overflow_moves_nothing(twins, fused, device):
    model, reference = (twin.to(device) for twin in twins)
    optimizer, scaler = optim.SGD(model.parameters(), lr=0.5, fused=fused), torch.amp.GradScaler(device.type)
    for seed, overflow in [(0, 1.0), (9, torch.inf), (1, 1.0), (2, 1.0)]:
        (inputs, labels), before = small_batch(seed=seed), copy.deepcopy(model)
        optimizer.zero_grad()
        scaler.scale(qt.losses.NCALoss()(model(inputs.to(device)), labels) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        if seed == 9:
            same_weights(model, before, 0)
    same_weights(model, train(reference, optim.SGD(reference.parameters(), lr=0.5)))
    close(model[6].weight.grad, reference[6].weight.grad, 1e-4)


@pytest.mark.slow
def test_a_compiled_step_equals_eager(twins):
    torch.compiler.reset()
    optimizer = optim.AdamW(twins[0].double().parameters(), lr=0.01)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    train(twins[0], optimizer)
    same_weights(twins[0], train(twins[1].double(), optim.AdamW(twins[1].parameters(), lr=0.01)), 1e-6)
    assert model_drift(twins[0]) < 1e-12


class Both(optim.Optimizer):
    def __init__(self, *inner):
        super().__init__([group for one in inner for group in one.param_groups], {})
        self.inner = inner

    def step(self, closure=None):
        for one in self.inner:
            one.step()


class Subclass(optim.SGD):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.grad.mul_(0.5)
        return super().step(closure)


class Hidden(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.run = lambda: inner.step()

    def step(self):
        self.run()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: Both(qt.optim.RiemannianSGD(weights[:-1], lr=0.2), optim.SGD(weights[-1:], lr=0.2)),
        lambda weights: Hidden(qt.optim.RiemannianSGD(weights, lr=0.2)),
        lambda weights: Hidden(optim.SGD(weights, lr=0.2)),
        lambda weights: Subclass(weights, lr=0.4),
    ],
)
def test_an_optimizer_that_wraps_others_takes_one_step(twins, wrap):
    train(twins[1], optim.SGD(twins[1].parameters(), lr=0.2))
    same_weights(train(twins[0], wrap(list(twins[0].parameters()))), twins[1])


@pytest.mark.parametrize("in_closure", [True, False])
def test_training_goes_on_after_a_step_that_raised(twins, in_closure):
    def fail(*_):
        raise KeyboardInterrupt

    optimizer = optim.SGD(twins[0].parameters(), lr=0.2)
    backward(twins[0], 7)
    with (
        optimizer.register_step_pre_hook(lambda *_: None if in_closure else fail()),
        pytest.raises(KeyboardInterrupt),
    ):
        optimizer.step(fail if in_closure else None)
    same_weights(train(twins[0], optimizer), train(twins[1], optim.SGD(twins[1].parameters(), lr=0.2)))


def test_other_optimizers_are_left_alone():
    class Flagged(optim.SGD):
        def step(self, flag):
            return flag

    plain, theirs = nn.Parameter(torch.ones(3)), geoopt.ManifoldParameter(torch.eye(3), geoopt.Stiefel())
    theirs.grad = torch.ones(3, 3)
    optim.SGD([theirs], lr=1).step()
    assert torch.equal(theirs, torch.eye(3) - 1)
    optimizer = optim.LBFGS([plain])
    optimizer.step(lambda: (optimizer.zero_grad(), (loss := plain.square().sum()).backward(), loss)[2])
    assert plain.abs().max() < 1e-4
    assert Flagged(stiefel_layer().parameters()).step(True) is True


def test_what_cannot_work_is_refused_before_anything_moves(twins):
    with pytest.raises(ValueError, match=r"LBFGS.*Conv2d.*minimize"):
        optim.LBFGS(twins[0].parameters()).step(lambda: backward(twins[0]))
    for kind in (optim.AdamW, qt.optim.RiemannianAdam):
        optimizer = kind(twins[0].parameters())
        optimizer.param_groups[0]["params"] = [nn.utils.parameters_to_vector(twins[0].parameters()).detach()]
        with pytest.raises(ValueError, match="DeepSpeed"):
            optimizer.step()
    same_weights(*twins, 0)


@pytest.mark.parametrize("manifold", [Stiefel(precision="mixed"), geoopt.CanonicalStiefel()], ids=str)
@pytest.mark.parametrize("kind", [optim.SGD, qt.optim.RiemannianSGD])
def test_a_weight_that_was_moved_outside_a_step_is_back_after_the_next(kind, manifold):
    layer = qt.nn.constrain(nn.Linear(512, 128, bias=False), manifold)
    optimizer = kind(layer.parameters(), lr=1e-3)
    for push in (0, 1e-3):
        with torch.no_grad():
            layer.weight += push * torch.randn(128, 512)
        layer.weight.grad = torch.randn(128, 512) / 100
        optimizer.step()
    assert drift(layer.weight) < 1e-4


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"memory_format": torch.channels_last}])
def test_narrow_weights_and_other_layouts_train(options):
    model = small_model().to(**options)
    before, optimizer = backward(model), optim.AdamW(model.parameters(), lr=0.02, fused=True)
    for _ in range(20):
        train(model, optimizer, steps=1)
    assert backward(model) < 0.9 * before
    assert qt.verify.check_model(model)


def test_a_zero_quotient_is_refused():
    layer = qt.nn.QuotientLinear(4, 2)
    nn.init.zeros_(layer.weight).grad = torch.ones(2, 4)
    with pytest.raises(ValueError, match="cannot be trained"):
        optim.AdamW(layer.parameters()).step()
