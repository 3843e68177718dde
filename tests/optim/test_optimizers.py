import copy
import io

import geoopt
import pytest
import torch

import quotorch as qt
from quotorch.manifolds import Quotient, Stiefel
from quotorch.optim import RiemannianAdam, RiemannianRMSprop, RiemannianSGD
from tests.helpers import (
    FRAMES,
    MANIFOLDS,
    METRICS,
    OPTIMIZERS,
    QUOTIENTS,
    close,
    conditioned,
    drift,
    is_quotient,
    orthonormal,
)

NAMESAKES = {
    RiemannianSGD: torch.optim.SGD,
    RiemannianAdam: torch.optim.Adam,
    RiemannianRMSprop: torch.optim.RMSprop,
}
OPTIONS = [
    (RiemannianSGD, {}),
    (RiemannianSGD, {"momentum": 0.9, "weight_decay": 0.1, "foreach": True}),
    (RiemannianSGD, {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    (RiemannianSGD, {"momentum": 0.8, "nesterov": True, "fused": True}),
    (RiemannianAdam, {}),
    (RiemannianAdam, {"betas": (0.7, 0.6), "amsgrad": True, "eps": 0.1, "fused": True}),
    (RiemannianAdam, {"weight_decay": 0.2, "maximize": True}),
    (RiemannianAdam, {"weight_decay": 0.2, "decoupled_weight_decay": True}),
    (RiemannianRMSprop, {}),
    (RiemannianRMSprop, {"momentum": 0.7, "alpha": 0.8, "weight_decay": 0.2}),
    (RiemannianRMSprop, {"centered": True, "maximize": True, "eps": 0.1}),
]


def parameter(x, manifold):
    return geoopt.ManifoldParameter(x.clone(), manifold=manifold)


def feed(optimizer, gradients):
    for gradient in gradients:
        for group in optimizer.param_groups:
            for point in group["params"]:
                point.grad = gradient.to(point).clone()
        optimizer.step()


class Rule:
    """The geometry of an update, as the docs state it."""

    def __init__(self, manifold, projected=False):
        self.manifold, self.projected = manifold, projected
        self.free = is_quotient(manifold) and not projected

    def gradient(self, x, euclidean):
        if not self.free:
            return (self.manifold.proju if self.projected else self.manifold.egrad2rgrad)(x, euclidean)
        values, vectors = torch.linalg.eigh(x.mT @ x)
        turned, values, exponent = euclidean @ vectors, values.unsqueeze(-2), METRICS[self.manifold.metric]
        if exponent == 1:
            values = values + torch.linalg.matrix_norm(turned / values.sqrt(), keepdim=True)
        return turned / values**exponent @ vectors.mT

    def project(self, x, u):
        return u if self.free else self.manifold.proju(x, u)

    def move(self, x, step, carried):
        y = x + step if self.free else self.manifold.retr(x, step)
        return y, carried @ (x.mT @ y) if isinstance(self.manifold, qt.manifolds.Grassmann) else carried


def descend(optimizer, loss, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_every_option_matches_torch_on_plain_and_on_flat_manifold_parameters(kind, options, device):
    start, *gradients = torch.randn(9, 5, 3, dtype=torch.float64, device=device)
    plain, reference = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.clone())
    flat = parameter(start, geoopt.Euclidean())
    feed(kind([flat, plain], lr=0.05, **options), gradients)
    feed(NAMESAKES[kind]([reference], lr=0.05, **options), gradients)
    assert torch.equal(plain, reference)
    close(flat, reference)


@pytest.mark.parametrize("manifold", MANIFOLDS)
@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_gradients_are_left_untouched(manifold, kind, options):
    x = parameter(orthonormal(6, 3), manifold)
    gradient = torch.randn(6, 3, dtype=torch.float64)
    optimizer = kind([x], lr=0.01, **options)
    for _ in range(2):
        feed(optimizer, [gradient])
        assert torch.equal(x.grad, gradient)


@pytest.mark.parametrize("manifold", MANIFOLDS)
@pytest.mark.parametrize("gradient", ["riemannian", "projected"])
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("shape", [(7, 3), (2, 4, 4)])
def test_sgd_equals_a_plain_loop(manifold, gradient, nesterov, shape, dtype, device):
    x = conditioned(*shape, condition=2.0 if is_quotient(manifold) else 1.0).to(device, dtype)
    gradients = torch.randn(6, *shape, dtype=dtype, device=device)
    point = parameter(x, manifold)
    feed(RiemannianSGD([point], lr=0.004, momentum=0.9, nesterov=nesterov, gradient=gradient), gradients)
    velocity, rule = torch.zeros_like(x), Rule(manifold, projected=gradient == "projected")
    for euclidean in gradients:
        tangent = rule.gradient(x, euclidean)
        velocity = 0.9 * velocity + tangent
        x, velocity = rule.move(x, -0.004 * (tangent + 0.9 * velocity if nesterov else velocity), velocity)
        velocity = rule.project(x, velocity)
    close(point, x)


@pytest.mark.parametrize("manifold", MANIFOLDS)
@pytest.mark.parametrize("kind", [RiemannianAdam, RiemannianRMSprop])
def test_adaptive_steps_equal_a_plain_loop(manifold, kind, device):
    x = orthonormal(7, 3).to(device)
    gradients = torch.randn(6, 7, 3, dtype=torch.float64, device=device)
    point = parameter(x, manifold)
    feed(kind([point], lr=0.01), gradients)
    mean, square, rule = torch.zeros_like(x), 0, Rule(manifold)
    for step, euclidean in enumerate(gradients, 1):
        tangent = rule.gradient(x, euclidean)
        rows = tangent.square().mean(1, keepdim=True)
        if kind is RiemannianAdam:
            mean, square = 0.9 * mean + 0.1 * tangent, 0.999 * square + 0.001 * rows
            direction = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
        else:
            square = 0.99 * square + 0.01 * rows
            direction = tangent / (square.sqrt() + 1e-8)
        x, mean = rule.move(x, -0.01 * rule.project(x, direction), mean)
    close(point, x)


@pytest.mark.slow
@pytest.mark.parametrize("manifold", QUOTIENTS)
@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_training_from_any_representative_gives_the_same_metric(manifold, kind, options, device):
    start, target = conditioned(2, 8, 3, condition=2.0).to(device)
    sign = -1 if options.get("maximize") else 1
    results = []
    for rotation in (torch.eye(3, dtype=torch.float64), orthonormal(3, 3)):
        x = parameter(start @ rotation.to(device), manifold)
        descend(
            kind([x], lr=0.002, **options),
            lambda x=x: sign * (x @ x.T - target @ target.T).square().sum(),
            40,
        )
        results.append(x @ x.T)
    close(*results, 1e-10)
    assert (results[0] - target @ target.T).norm() < 0.95 * (start @ start.T - target @ target.T).norm()


@pytest.mark.parametrize(
    "manifold",
    [
        geoopt.Sphere(),
        geoopt.PoincareBall(),
        geoopt.Stiefel(),
        geoopt.Stiefel(canonical=False),
        geoopt.Scaled(Stiefel(), 2.0),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["RiemannianSGD", "RiemannianAdam"])
def test_other_manifolds_move_as_under_geoopt(manifold, name):
    start = manifold.projx(0.2 * torch.randn(6, 3, dtype=torch.float64))
    gradients = torch.randn(5, 6, 3, dtype=torch.float64)
    options = {"momentum": 0.9} if name == "RiemannianSGD" else {}
    ours, theirs = parameter(start, manifold), parameter(start, manifold)
    peer = getattr(geoopt.optim, name)([theirs], lr=0.01, **options)
    if options:
        peer.state[theirs]["momentum_buffer"] = torch.zeros_like(start)  # geoopt starts it at the gradient
    feed(peer, gradients)
    feed(getattr(qt.optim, name)([ours], lr=0.01, **options), gradients)
    close(ours, theirs, 1e-9)


@pytest.mark.parametrize("manifold", [Stiefel(), Quotient()], ids=str)
@pytest.mark.parametrize("kind", [RiemannianAdam, RiemannianRMSprop])
def test_adaptive_steps_are_as_long_as_torchs(manifold, kind):
    start, gradients = orthonormal(512, 64).float(), torch.randn(1, 512, 64)
    ours, theirs = parameter(start, manifold), torch.nn.Parameter(start.clone())
    feed(kind([ours], lr=1e-3), gradients)
    feed(NAMESAKES[kind]([theirs], lr=1e-3), gradients)
    assert 0.9 < (ours - start).norm() / (theirs - start).norm() < 1.1


@pytest.mark.slow
@pytest.mark.parametrize("manifold", FRAMES)
def test_5000_float32_steps_do_not_drift(manifold, device):
    x = parameter(orthonormal(64, 16).float().to(device), manifold)
    feed(RiemannianSGD([x], lr=0.01, momentum=0.9), torch.randn(5000, 64, 16))
    assert drift(x) < 1e-5


@pytest.mark.parametrize("manifold", FRAMES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_off_manifold_start_acts_as_its_nearest_point(manifold, optimizer):
    start, *gradients = torch.randn(4, 8, 3)
    off, on = parameter(start, manifold), parameter(manifold.projx(start), manifold)
    feed(optimizer([off, on]), gradients)
    close(off, on)


@pytest.mark.parametrize("manifold", FRAMES)
def test_a_point_spoiled_between_steps_and_a_huge_step_both_recover(manifold):
    x = parameter(orthonormal(30, 6).float(), manifold)
    optimizer = RiemannianSGD([x], lr=0.1, momentum=0.9)
    feed(optimizer, [1e6 * torch.randn(30, 1) @ torch.randn(1, 6)])
    assert drift(x) < 1e-5
    x.data.normal_()
    feed(optimizer, torch.randn(1, 30, 6))
    assert drift(x) < 1e-5


@pytest.mark.parametrize("manifold", MANIFOLDS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_rank_deficient_start_is_refused_and_a_nan_gradient_shows(manifold, optimizer):
    with pytest.raises(ValueError, match="rank 1 for p = 3"):
        feed(optimizer([parameter(torch.ones(6, 3), manifold)]), torch.randn(1, 6, 3))
    x = parameter(orthonormal(6, 3), manifold)
    feed(optimizer([x]), torch.full((2, 6, 3), torch.nan))
    assert x.isnan().any()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_weight_decay_leaves_a_stiefel_weight_alone(optimizer):
    decayed, free = parameter(orthonormal(12, 4), Stiefel()), parameter(orthonormal(12, 4), Stiefel())
    free.data.copy_(decayed)
    feed(optimizer([{"params": [decayed], "weight_decay": 0.5}, {"params": [free]}]), torch.randn(5, 12, 4))
    close(decayed, free)


def test_decoupled_decay_shrinks_a_quotient_point():
    start = conditioned(6, 3, condition=5.0)
    x = parameter(start, Quotient())
    feed(RiemannianAdam([x], lr=0.1, weight_decay=0.5, decoupled_weight_decay=True), torch.zeros(1, 6, 3))
    close(x, 0.95 * start)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_closures_groups_schedulers_and_hooks(optimizer):
    model = torch.nn.Sequential(torch.nn.Linear(5, 6), qt.nn.StiefelLinear(6, 4), qt.nn.QuotientLinear(4, 2))
    before, inputs, calls = copy.deepcopy(model), torch.randn(9, 5), []
    steps = optimizer(model[:2].parameters())
    steps.add_param_group({"params": model[2].parameters(), "lr": 0.0})
    steps.register_step_post_hook(lambda *_: calls.append("step"))
    scheduler = torch.optim.lr_scheduler.StepLR(steps, 1, gamma=0.0)

    def closure():
        steps.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        return loss

    first = steps.step(closure)
    scheduler.step()
    second, third = steps.step(closure), steps.step(closure)
    assert second < first
    close(third, second)
    assert torch.equal(model[2].weight, before[2].weight)
    assert not torch.equal(model[1].weight, before[1].weight)
    assert len(calls) == 3


@pytest.mark.parametrize(("kind", "options"), OPTIONS)
@pytest.mark.parametrize("storage", [torch.float32, torch.bfloat16], ids=str)
def test_resume_is_exact(kind, options, storage, device):
    def build():
        layers = torch.nn.Linear(5, 6), qt.nn.StiefelLinear(6, 4), qt.nn.QuotientLinear(4, 2)
        model = torch.nn.Sequential(*layers).to(device, storage)
        return model, kind(model.parameters(), lr=0.01, **options)

    inputs = torch.randn(9, 5).to(device, storage)
    (model, optimizer), (resumed, resumed_optimizer) = build(), build()
    descend(optimizer, lambda: model(inputs).square().mean(), 3)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights)
    resumed_optimizer.load_state_dict(state)
    copied, copied_optimizer = copy.deepcopy((model, optimizer))
    for one, steps in [(model, optimizer), (resumed, resumed_optimizer), (copied, copied_optimizer)]:
        descend(steps, lambda one=one: one(inputs).square().mean(), 3)
        torch.testing.assert_close(one.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("manifold", [Stiefel(), Quotient()], ids=str)
def test_steps_below_bfloat16_resolution_add_up(manifold):
    start, gradients = orthonormal(32, 4).float(), torch.randn(32, 4).bfloat16().expand(300, -1, -1)
    narrow, wide = parameter(start.bfloat16(), manifold), parameter(start, manifold)
    lr = 1e-4 * (1 + gradients[0].norm().item() * is_quotient(manifold))  # what the damping takes
    feed(RiemannianSGD([narrow, wide], lr=lr), gradients)
    assert (narrow - wide).norm() < 0.05 * (wide - start).norm()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda p: RiemannianSGD(p, gradient="exact"), ValueError, "'exact'.*'projected'"),
        (lambda p: RiemannianSGD([{"params": p, "gradient": "x"}]), ValueError, "unknown gradient"),
        (lambda p: RiemannianSGD([{"params": p, "lr": -1}]), ValueError, "lr is -1"),
        (lambda p: RiemannianSGD(p, nesterov=True), ValueError, "Nesterov"),
        (lambda p: RiemannianSGD(p, differentiable=True), ValueError, "differentiable=True is not"),
        (lambda p: RiemannianRMSprop(p, stabilize=10), TypeError, "stabilize"),
    ],
)
def test_options_that_cannot_work_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build([parameter(orthonormal(4, 2), Stiefel())])


@pytest.mark.parametrize("manifold", QUOTIENTS)
def test_weight_decay_shrinks_a_quotient_point_as_it_does_a_plain_one(manifold):
    start = conditioned(16, 4, condition=3.0)
    ours, plain = parameter(start, manifold), torch.nn.Parameter(start.clone())
    for point in (ours, plain):
        feed(
            RiemannianSGD([point], lr=0.1, momentum=0.9, weight_decay=0.01), torch.zeros(300, 16, 4).double()
        )
    close(ours, plain)


def test_a_point_that_loses_rank_in_training_is_reported():
    x = parameter(torch.ones(6, 2), Quotient())
    with pytest.warns(RuntimeWarning, match="rank-deficient"):
        feed(geoopt.optim.RiemannianSGD([x], lr=0.1), torch.ones(1, 6, 2))


@pytest.mark.parametrize(
    ("kind", "option"), [(RiemannianAdam, {"betas": (1, 0.9)}), (RiemannianRMSprop, {"alpha": 2})]
)
def test_a_group_has_its_options_checked(kind, option):
    with pytest.raises(ValueError, match="from 0 to"):
        kind([{"params": [torch.zeros(1)], **option}])
