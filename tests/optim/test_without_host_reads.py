"""The paths that a GPU takes, tested anywhere: by fake tensors, one compiled graph, and their numbers."""

import copy
import functools

import geoopt
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import quotorch as qt
from quotorch._geometry.point import Point
from quotorch._geometry.steps import step_at
from quotorch._torch import devices
from quotorch.manifolds import Quotient, Stiefel, _linalg
from quotorch.manifolds._kernels import cholesky_qr
from tests.conftest import needs_cuda
from tests.helpers import METRICS, OPTIMIZERS, QUOTIENTS, close, conditioned, drift, is_quotient, orthonormal
from tests.manifolds.test_more_manifolds import CASES

STEPPING = [
    *QUOTIENTS,
    pytest.param(Stiefel(), id="qr"),
    pytest.param(Stiefel(retraction="cayley"), id="cayley"),
    pytest.param(qt.manifolds.Grassmann(), id="grassmann"),
]
EVERY = {
    **{one.id: (one.values[0], (7, 3)) for one in STEPPING},
    "polar": (Stiefel(retraction="polar"), (7, 3)),
    "rotations": (qt.manifolds.SpecialOrthogonal(), (2, 4, 4)),
    **CASES,
}
each_manifold = pytest.mark.parametrize(("manifold", "shape"), EVERY.values(), ids=EVERY)
LABELS = torch.arange(12) // 3
LOSSES = {
    **{
        mining: qt.losses.TripletLoss(mining=mining) for mining in ("semihard", "semihard-all", "hard", "all")
    },
    "nca": qt.losses.NCALoss(),
    "npair": qt.losses.NPairLoss(),
    "binomial": qt.losses.BinomialDevianceLoss(),
    "tree": lambda x, y: qt.losses.SpanningTreeLoss(boundary=2.0)(x[:6], y[:6], x[6:], y[:6]),
    "consistency": lambda x, y: qt.losses.GraphConsistencyLoss()(x.view(2, 6, -1), y[:6]),
    "lmnc": lambda x, y: qt.losses.LMNCLoss()(x.square(), y),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        for module in (devices, cholesky_qr, _linalg):
            monkeypatch.setattr(module, "reads_are_free", lambda _: False)

    return switch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def stepped(start, manifold, build, gradients, wrap=lambda step: step):
    point = geoopt.ManifoldParameter(start.clone(), manifold=manifold)
    step = wrap(build([point]).step)
    for gradient in gradients:
        point.grad = gradient
        step()
    return point


@pytest.mark.parametrize("manifold", STEPPING)
@pytest.mark.parametrize("build", OPTIMIZERS)
@pytest.mark.parametrize("shape", [(9, 4), (2, 5, 5), (6, 1)])
def test_steps_equal_those_that_read_values(manifold, build, shape, dtype, as_on_a_gpu):
    start = conditioned(*shape, condition=4.0 if is_quotient(manifold) else 1.0).to(dtype)
    start = 2 * start if is_quotient(manifold) else start  # well clear of rank loss
    gradients = 0.01 * torch.randn(5, *shape, dtype=dtype)
    expected = stepped(start, manifold, build, gradients)
    as_on_a_gpu()
    close(stepped(start, manifold, build, gradients), expected)


@pytest.mark.parametrize("metric", METRICS)
def test_the_quotient_projects_at_an_ill_conditioned_point_and_stays_finite_without_rank(metric, as_on_a_gpu):
    manifold, x, u = Quotient(metric=metric), conditioned(20, 6, condition=200.0), torch.randn(20, 6).double()
    expected = manifold.proju(x, u)
    as_on_a_gpu()
    close(step_at(manifold, x, projects=True).project_(u.clone()), expected, 1e-6)
    for flat in (torch.ones(20, 6), torch.zeros(20, 6), torch.ones(20, 6).double()):
        assert step_at(manifold, flat, projects=True).project_(u.to(flat, copy=True)).isfinite().all()
        assert step_at(manifold, flat).gradient(u.to(flat)).isfinite().all()


@pytest.mark.parametrize("metric", METRICS)
def test_the_damping_spares_a_float32_point_short_of_rank_loss(metric, as_on_a_gpu):
    manifold, x, u = (
        Quotient(metric=metric),
        conditioned(64, 16, condition=1000.0).float(),
        torch.randn(64, 16),
    )
    expected = manifold.egrad2rgrad(x.double(), u.double())
    u = manifold._times_inverse_metric(x, u)
    as_on_a_gpu()
    assert (
        torch.dist(step_at(manifold, x, projects=True).project_(u.clone()), expected) < 2e-3 * expected.norm()
    )


def test_a_fit_of_lower_rank_stays_converged(dtype, as_on_a_gpu):
    as_on_a_gpu()
    factor = torch.randn(16, 2, dtype=dtype) / 4
    point = geoopt.ManifoldParameter(torch.randn(16, 6, dtype=dtype) / 4, manifold=Quotient())
    optimizer, losses = qt.optim.RiemannianSGD([point], lr=0.05, momentum=0.9), []
    for _ in range(600):
        residual = (point @ point.T - factor @ factor.T).detach()
        point.grad = residual @ point.detach()
        losses.append(residual.square().sum() / 4)
        optimizer.step()
    assert max(losses[300:]) < 1e-10


class NoWaiting(TorchDispatchMode):
    """Refuses the operations for which the host waits for a GPU."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        words = ("local_scalar", "nonzero", "equal", "svd", "eig", "matrix_exp", "check_errors", "unique")
        assert not any(word in operation.__name__ for word in words) or arguments[0].is_cpu, operation
        return operation(*arguments, **options or {})


@each_manifold
@pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("build", [*OPTIMIZERS, pytest.param(torch.optim.AdamW, id="torch's")])
def test_neither_a_later_step_nor_an_average_waits_for_the_host(manifold, shape, place, build, monkeypatch):
    monkeypatch.setattr(Point, "is_on_manifold", lambda *_, **__: True)  # the first step's read
    manifold = copy.deepcopy(manifold)
    point = geoopt.ManifoldParameter(manifold.random(shape).data.to(place), manifold=manifold)
    optimizer, average = build([point]), point.detach().clone()
    point.grad = torch.randn_like(point)
    optimizer.step()
    count, update = torch.ones((), device=place), qt.optim.averaging_fn(torch.nn.ParameterList([point]))
    with NoWaiting():
        optimizer.step()
        assert update(average, point.detach(), count).device == point.device
    with pytest.raises(AssertionError), NoWaiting():
        torch.linalg.svd(point.detach())


@each_manifold
@pytest.mark.parametrize("weight", [0.001, 0.4])
def test_an_average_without_waiting_is_the_same(manifold, shape, weight, dtype, as_on_a_gpu):
    x, y = manifold.random(2, *shape, dtype=dtype).data.as_subclass(torch.Tensor)
    expected = manifold.blend(x, y, weight)
    as_on_a_gpu()
    close(manifold.blend(x, y, weight), expected)
    if not is_quotient(manifold) and not isinstance(manifold, qt.manifolds.PositiveDefinite):
        assert manifold.check_point_on_manifold(manifold.blend(x, -x, 0.5))


@pytest.mark.parametrize("kind", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("condition", [1.0, 1e3, 1e12])
def test_the_polar_factor_without_waiting_is_orthonormal_and_nearest(kind, condition, as_on_a_gpu):
    as_on_a_gpu()
    y = (1e9 * conditioned(2, 40, 30, condition=condition)).to(kind) * (1j if kind.is_complex else 1)
    polar = _linalg.polar_without_waiting(y)
    assert drift(polar) < 30 * torch.finfo(kind).eps
    close((polar.conj() * y).real.sum((1, 2)), torch.linalg.svdvals(y).sum(1))


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays the same operations on the same memory, with no Python between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        call = functools.partial(operation, *arguments, **options or {})
        self.calls.append((call, call()))
        return self.calls[-1][1]

    @torch.no_grad()
    def replay(self):
        for call, results in self.calls:
            for old, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
                if torch.is_tensor(old) and not old.is_set_to(new):
                    old.copy_(new)


@pytest.mark.parametrize("layer", [qt.nn.StiefelLinear, qt.nn.QuotientLinear])
@pytest.mark.parametrize("count", [1, 3])
def test_the_second_step_can_be_recorded_and_replayed(layer, count, as_on_a_gpu):
    as_on_a_gpu()
    ours = [layer(16, 4).weight for _ in range(count)]
    theirs = copy.deepcopy(ours)
    for one, other in zip(ours, theirs, strict=True):
        one.grad = other.grad = 0.1 * torch.randn_like(one)
    recorded, eager = (qt.optim.RiemannianSGD(points, lr=0.05, momentum=0.9) for points in (ours, theirs))
    recorded.step()
    with Recording() as graph:
        recorded.step()
    for _ in range(5):
        graph.replay()
    for _ in range(7):
        eager.step()
    close(torch.stack(ours), torch.stack(theirs))


@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 1e3), (torch.float64, 1e6)])
def test_a_huge_step_and_many_small_ones_stay_orthonormal(dtype, length, as_on_a_gpu):
    as_on_a_gpu()
    start, rank_one = orthonormal(64, 16).to(dtype), torch.randn(64, 1, dtype=dtype) * torch.randn(16) / 32
    for rate, gradients in [(length, [rank_one]), (0.05, torch.randn(500, 64, 16, dtype=dtype))]:
        point = stepped(start, Stiefel(), lambda p, rate=rate: qt.optim.RiemannianSGD(p, rate), gradients)
        assert drift(point) < 30 * torch.finfo(dtype).eps


@pytest.mark.parametrize("manifold", STEPPING[2:4])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (qt.optim.RiemannianSGD, {"momentum": 0.9}),
        (qt.optim.RiemannianAdam, {"capturable": True}),
        (qt.optim.RiemannianRMSprop, {"capturable": True, "centered": True}),
    ],
)
def test_a_step_on_fake_tensors_reads_no_value(manifold, kind, options, monkeypatch):
    monkeypatch.setattr(Point, "is_on_manifold", lambda *_, **__: True)  # the first step's read
    point = geoopt.ManifoldParameter(torch.empty(300, 7, device="meta"), manifold=manifold)
    optimizer = kind([point], **options)
    optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
    point.grad = torch.empty_like(point)
    optimizer.step()
    assert point._version > 0
    with pytest.raises(RuntimeError):
        point.sum().item()


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_reads_no_value_and_compiles_to_one_graph(name):
    with FakeTensorMode():
        x = torch.empty(12, 4, device="meta", requires_grad=True)
        LOSSES[name](x, torch.empty(12, dtype=torch.long, device="meta")).backward()
    x = torch.randn(12, 4, requires_grad=True)
    ours, eager = (
        torch.compile(LOSSES[name], fullgraph=True, backend="aot_eager")(x, LABELS),
        LOSSES[name](x, LABELS),
    )
    close(ours, eager)
    close(*(torch.autograd.grad(value, x)[0] for value in (ours, eager)))


def test_wlmnc_reads_no_value_between_its_windows_and_refreshes():
    loss = qt.losses.WLMNCLoss()
    loss.refresh(torch.randn(12, 4), LABELS)
    episode = torch.empty(12, 4, device="meta"), LABELS.to("meta"), torch.arange(4, device="meta")
    assert loss.to("meta")(*episode).is_meta
    loss.switch()
    assert loss.refresh_due
    assert loss(*episode).is_meta


@pytest.mark.slow
@pytest.mark.parametrize("layer", [qt.nn.StiefelLinear, qt.nn.QuotientLinear])
@pytest.mark.parametrize("build", OPTIMIZERS[:2])
def test_a_step_compiles_to_one_graph(layer, build):
    model = layer(9, 4)
    eager, x = copy.deepcopy(model), torch.randn(5, 9)
    for one in (model, eager):
        optimizer = build(one.parameters())
        step = (
            optimizer.step
            if one is eager
            else torch.compile(optimizer.step, fullgraph=True, backend="aot_eager")
        )
        for _ in range(3):
            optimizer.zero_grad()
            one(x).sin().sum().backward()
            step()
    close(model.weight, eager.weight)


def test_reduced_precision_products_do_not_loosen_the_constraint(device, monkeypatch):
    """Few CPUs honour the setting, so here every float32 product is also rounded as TF32 would round it."""

    class Rounding(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if "mm" in operation.__name__ and arguments[0].dtype == torch.float32:
                arguments = (*arguments[:-2], *(factor.half().float() for factor in arguments[-2:]))
            return operation(*arguments, **options or {})

    start, gradients = orthonormal(64, 16).float().to(device), torch.randn(3, 64, 16, device=device)

    def worst_drift():
        with Rounding():
            point = stepped(start, Stiefel(), OPTIMIZERS[0].values[0], gradients)
            moved = Stiefel().retr(start, gradients[0] / 9)
        return drift(torch.stack([point, moved]))

    assert worst_drift() > 1e-5
    torch.set_float32_matmul_precision("medium")
    try:
        assert worst_drift() < 1e-6
        if device == "cpu":  # where the fallback for huge steps stays
            huge = 1e6 * gradients[:1, :, :1] * gradients[1, 0]
            assert drift(stepped(start, Stiefel(), OPTIMIZERS[0].values[0], huge)) < 1e-6
    finally:
        torch.set_float32_matmul_precision("highest")


@needs_cuda
@pytest.mark.parametrize("layer", [qt.nn.StiefelLinear, qt.nn.QuotientLinear])
def test_a_training_step_replays_from_a_cuda_graph(layer):
    model = torch.nn.Sequential(*(layer(32, 32, device="cuda") for _ in range(2)))
    eager, x, labels = copy.deepcopy(model), torch.randn(12, 32, device="cuda"), LABELS.cuda()

    def step(one, optimizer):
        optimizer.zero_grad()
        LOSSES["semihard-all"](one(x) / 4, labels).backward()
        optimizer.step()

    ours, theirs = (qt.optim.RiemannianSGD(one.parameters(), lr=0.1, momentum=0.9) for one in (model, eager))
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(model, ours)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step(model, ours)
    step(eager, theirs)
    for _ in range(3):
        graph.replay()
        step(eager, theirs)
    close(*(torch.stack([part.weight for part in one]) for one in (model, eager)))


@pytest.mark.slow
def test_a_start_off_the_manifold_is_treated_alike_when_compiled():
    def build(points):
        return qt.optim.RiemannianSGD(points, lr=0.05, momentum=0.9)

    def compiled(step):
        return torch.compile(step, fullgraph=True, backend="aot_eager")

    gradients = torch.randn(3, 8, 3)
    for start in torch.randn(2, 8, 3):  # the second finds the first one's graph
        close(
            stepped(start, Stiefel(), build, gradients, compiled), stepped(start, Stiefel(), build, gradients)
        )
    with pytest.raises(Exception, match="rank-deficient"):
        stepped(torch.ones(8, 3), Stiefel(), build, gradients, compiled)
