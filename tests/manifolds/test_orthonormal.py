"""Grassmann, the rotations and complex points: against oracles, by their properties, and in a model."""

import copy
import io
import math
import pickle

import geoopt
import numpy as np
import pymanopt
import pytest
import scipy.linalg
import scipy.spatial.transform
import torch
from hypothesis import given
from torch.optim.swa_utils import AveragedModel

import quotorch as qt
from quotorch.manifolds import Grassmann, SpecialOrthogonal, Stiefel
from quotorch.manifolds._kernels import BlockedQR
from tests.helpers import OPTIMIZERS, cases, close, drift, wide
from tests.manifolds.kinds import KINDS, each_kind, each_retraction


@each_retraction
@given(case=cases())
def test_properties(kind, dtype, device, case):
    torch.manual_seed(case.seed)
    manifold, (x, u, v) = kind.manifold, kind.draw(*case.shape, dtype=dtype, device=device)
    tangent = manifold.proju(x, v)
    close(manifold.proju(x, tangent), tangent)
    derivative = (u.conj() * tangent).real.sum((-2, -1))
    close(manifold.inner(x, manifold.egrad2rgrad(x, u), tangent), derivative, scale=u.norm() * v.norm())
    close(manifold.retr(x, 0 * u), x)
    for length in (0.1, 1e4):
        y, moved = manifold.retr_transp(x, length * manifold.proju(x, u), tangent)
        manifold.assert_check_point_on_manifold(y)
        manifold.assert_check_vector_on_tangent(y, moved)
        assert drift(y) < 40 * torch.finfo(dtype).eps


@pytest.mark.slow
@each_retraction
def test_verify_passes(kind, dtype):
    report = qt.verify.check_manifold(kind.manifold, kind.shape(2, 3, 2), dtype=kind.dtype(dtype), steps=5)
    assert report.passed, report
    dimension = {"Grassmann": (2, 4), "SpecialOrthogonal": (3,), "Stiefel": (3, 8)}[kind.manifold.name]
    assert report["projection rank"].note.endswith(f"dimension {dimension[kind.is_complex]}")


@pytest.mark.slow
@pytest.mark.parametrize("manifold", [Stiefel(), Grassmann()], ids=str)
def test_verify_counts_a_large_complex_rank_and_finds_a_missing_conjugate(manifold):
    assert qt.verify.check_manifold(manifold, (200, 3), dtype=torch.complex128, steps=1).passed
    wrong = type("Wrong", (type(manifold),), {"proju": lambda _, x, u: u - x @ (x.mT @ u)})()
    assert "tangency" in qt.verify.check_manifold(wrong, (5, 2), dtype=torch.complex128, steps=1).failures


@pytest.mark.slow
@each_retraction
def test_gradcheck(kind):
    manifold, (x, u, _) = kind.manifold, kind.draw(3, 2)
    inputs = (x.requires_grad_(), (0.1 * manifold.proju(x, u)).detach().requires_grad_())
    for operation in (manifold.proju, manifold.retr, manifold.inner, manifold.expmap):
        assert torch.autograd.gradcheck(operation, inputs)
    for y in (x, u.requires_grad_(), (-u).detach().requires_grad_()):  # one of the last two reflects
        assert torch.autograd.gradcheck(manifold.projx, [y])
        assert torch.autograd.gradgradcheck(manifold.projx, [y])


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("grassmann", pymanopt.manifolds.Grassmann(7, 3)),
        ("complex grassmann", pymanopt.manifolds.ComplexGrassmann(7, 3)),
    ],
)
def test_grassmann_equals_pymanopt_and_scipy(name, peer):
    manifold, (x, u, v) = KINDS[name].manifold, KINDS[name].draw(7, 3)
    y, tangent = manifold.projx(v), manifold.proju(x, u)
    close(tangent, peer.projection(x.numpy(), u.numpy()))
    close(manifold.logmap(x, y), peer.log(x.numpy(), y.numpy()), 1e-12)
    close(manifold.dist(x, y), np.linalg.norm(scipy.linalg.subspace_angles(x, y)), 1e-12)
    end, expected = manifold.expmap(x, tangent), torch.tensor(peer.exp(x.numpy(), tangent.numpy()))
    close(end @ end.mH, expected @ expected.mH, 1e-12)
    turn = manifold.random(3, 3, dtype=x.dtype)
    close(manifold.transp(x, y @ turn, tangent), manifold.transp(x, y, tangent) @ turn)
    close(manifold.transp(x @ turn, y, tangent @ turn), manifold.transp(x, y, tangent))


@pytest.mark.parametrize("angle", [0.0, 1e-9, 1.0, math.pi / 2])
def test_a_tiny_and_a_right_angle_between_subspaces_keep_their_digits(angle):
    x, y = torch.eye(4, 2, dtype=torch.float64), torch.eye(4, 2, dtype=torch.float64)
    y[1:3, 1] = torch.tensor([math.cos(angle), math.sin(angle)], dtype=torch.float64)
    assert Grassmann().dist(x, y).item() == pytest.approx(angle, rel=1e-12)
    close(Grassmann().expmap(x, Grassmann().logmap(x, y)), y)


@pytest.mark.parametrize("n", [1, 2, 3, 6])
def test_rotations_equal_scipy(n):
    manifold, (x, u, v) = SpecialOrthogonal(), KINDS["rotations"].draw(n, n)
    y, tangent = manifold.projx(v), manifold.proju(x, u)
    logarithm = torch.tensor(scipy.linalg.logm(x.T @ y).real)
    close(manifold.logmap(x, y), x @ logarithm, 1e-12)
    close(manifold.dist(x, y), logarithm.norm(), 1e-12)
    close(manifold.expmap(x, tangent), x @ torch.tensor(scipy.linalg.expm((x.T @ tangent).numpy())), 1e-12)


def test_the_nearest_rotation_is_kabschs_and_random_ones_are_uniform():
    manifold = SpecialOrthogonal()
    for matrix in torch.randn(8, 3, 3, dtype=torch.float64):
        nearest, _ = scipy.spatial.transform.Rotation.align_vectors(matrix.T, np.eye(3))
        close(manifold.projx(matrix), nearest.as_matrix(), 1e-12)
    drawn = manifold.random(4000, 3, 3)
    close(drawn.det(), torch.ones(4000))
    assert drawn.mean(0).abs().max() < 0.04  # four standard errors


@pytest.mark.parametrize("name", ["grassmann", "rotations"])
def test_distance_and_logarithm_have_gradients(name):
    manifold, (x, u, _) = KINDS[name].manifold, KINDS[name].draw(4, 2)
    for method in (manifold.dist, manifold.logmap):
        assert torch.autograd.gradcheck(lambda y, f=method: f(x, manifold.projx(y)), [u.requires_grad_()])
    y = x.clone().requires_grad_()
    assert torch.autograd.grad(manifold.dist2(x, y), y)[0].abs().max() < 1e-12


def test_a_batch_of_large_rotations():
    manifold = SpecialOrthogonal()
    for points in (manifold.random(4, 170, 170), manifold.projx(torch.randn(4, 170, 170))):
        close(torch.tensor(np.linalg.det(points.double().numpy())), torch.ones(4), 1e-4)


def test_what_is_no_rotation_is_explained():
    manifold, half_turn = SpecialOrthogonal(), torch.tensor([1.0, -1, -1]).diag()
    with pytest.raises(ValueError, match="reflection"):
        manifold.assert_check_point_on_manifold(-torch.eye(3))
    with pytest.raises(ValueError, match=r"5×3.*square"):
        manifold.random(5, 3)
    with pytest.raises(ValueError, match="needs a real"):
        manifold.random(3, 3, dtype=torch.complex64)
    with pytest.raises(ValueError, match="half a turn"):
        manifold.logmap(torch.eye(3), half_turn)
    close(manifold.dist(torch.eye(3), half_turn), torch.tensor(math.sqrt(2) * math.pi))


def test_a_square_stiefel_point_keeps_its_determinant_and_a_rotation_regains_its_own():
    start, gradients = -torch.eye(3), torch.randn(50, 3, 3)
    frame = geoopt.ManifoldParameter(start.clone(), manifold=Stiefel())
    rotation = geoopt.ManifoldParameter(torch.eye(3), manifold=SpecialOrthogonal())
    optimizer = qt.optim.RiemannianSGD([frame, rotation], lr=1.0)
    for index, gradient in enumerate(gradients):
        frame.grad, rotation.grad = gradient, gradient * 10.0 ** (index % 13)
        if index == 20:  # as from a wrong checkpoint
            rotation.data.copy_(start)
        optimizer.step()
        close(torch.stack([frame, rotation]).det(), [-1.0, 1.0])


def trace_problem(kind, dtype=torch.float64, device="cpu"):
    """A point, a cost, and its least value by a closed form."""
    x = geoopt.ManifoldParameter(kind.draw(6, 2, dtype=dtype, device=device)[0], manifold=kind.manifold)
    basis = Stiefel().random(6, 6, dtype=x.dtype, device=device).as_subclass(torch.Tensor)
    if isinstance(kind.manifold, SpecialOrthogonal):  # the best orthogonal matrix is a reflection
        values = torch.tensor([3, 3, 2, 2, 2, -0.5], device=device)
        matrix = kind.manifold.projx(basis) * values
        return x, lambda: -(matrix * x).sum(), -values.sum()
    matrix = basis * torch.tensor([-2, -1, 1, 1, 2, 2], device=device) @ basis.mH
    return x, lambda: (x.conj() * (matrix @ x)).real.sum(), -3.0


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("build", OPTIMIZERS)
def test_the_stochastic_optimizers_reach_the_closed_form_and_stay_there(kind, build, device):
    x, cost, least = trace_problem(kind, torch.float32, device)
    optimizer, values = build([x]), []
    for _ in range(500):
        optimizer.zero_grad()
        (value := cost()).backward()
        values.append(value.item())
        optimizer.step()
    assert least - 1e-4 < min(values) <= max(values[350:]) < least + 5e-3
    assert drift(x) < 1e-6


@each_retraction
@pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-region"])
def test_minimize_reaches_the_closed_form(kind, method, device):
    x, cost, least = trace_problem(kind, device=device)
    result = qt.optim.minimize(cost, x, method=method, tolerance=1e-10)
    assert result.converged
    assert result.value == pytest.approx(float(least), abs=1e-12)


@pytest.mark.parametrize("name", ["grassmann", "complex grassmann"])
@pytest.mark.parametrize("build", OPTIMIZERS)
def test_training_from_any_basis_gives_the_same_span(name, build):
    x, cost, _ = trace_problem(KINDS[name])
    start, spans = x.detach().clone(), []
    for turn in (torch.eye(2, dtype=x.dtype), Stiefel().random(2, 2, dtype=x.dtype)):
        x.data.copy_(start @ turn)
        optimizer = build([x])
        for _ in range(10):
            optimizer.zero_grad()
            cost().backward()
            optimizer.step()
        spans.append(x.detach() @ x.detach().mH)
    close(*spans, 1e-12)


def train(layers, optimizer, steps=3, step=None):
    for index in range(steps):
        optimizer.zero_grad()
        for layer in layers:
            generator = torch.Generator().manual_seed(index)
            inputs = torch.randn(5, 7, generator=generator, dtype=layer.weight.dtype)
            (layer(inputs) - 1).abs().square().mean().backward()
        (step or optimizer.step)()


@each_kind
class TestInAModel:
    def test_constrain_takes_the_nearest_point_and_keeps_a_point_that_is_on(self, kind):
        layer = torch.nn.Linear(*kind.shape(7, 3), dtype=kind.dtype())
        if isinstance(kind.manifold, SpecialOrthogonal):
            layer.weight.data[0] *= layer.weight.data.det().sign()
        nearest = torch.tensor(scipy.linalg.polar(layer.weight.detach())[0])
        close(qt.nn.constrain(layer, kind.manifold).weight, nearest)
        before = layer.weight.detach().clone()
        assert torch.equal(qt.nn.constrain(layer, kind.manifold).weight, before)
        assert qt.verify.check_model(layer).passed
        assert type(qt.nn.release(layer).weight) is torch.nn.Parameter

    @pytest.mark.parametrize("build", OPTIMIZERS)
    def test_stacked_resumed_and_pickled_runs_agree_with_a_lone_one(self, kind, build):
        first = kind.layer()
        layers = torch.nn.ModuleList(copy.deepcopy(first) for _ in range(3))
        lone, together = (
            build(first.parameters(), weight_decay=0.1),
            build(layers.parameters(), weight_decay=0.1),
        )
        train([first], lone), train(layers, together)
        torch.save([first.state_dict(), lone.state_dict()], file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        resumed = pickle.loads(pickle.dumps(kind.layer(device="meta")))
        resumed.load_state_dict(weights, assign=True)
        again = build(resumed.parameters())
        again.load_state_dict(state)
        train([first], lone), train(layers, together), train([resumed], again)
        assert torch.equal(resumed.weight, first.weight)
        close(layers[2].weight, first.weight)
        assert drift(first.weight) < 1e-6

    @pytest.mark.slow
    def test_the_compiled_and_the_branch_free_step_equal_the_eager_one(self, kind, monkeypatch):
        torch.compiler.reset()
        eager = kind.layer()
        compiled, branch_free = copy.deepcopy(eager), copy.deepcopy(eager)
        build = OPTIMIZERS[1].values[0]
        train([eager], build([eager.weight]))
        optimizer = build([compiled.weight])
        train([compiled], optimizer, step=torch.compile(optimizer.step, fullgraph=True, backend="aot_eager"))
        monkeypatch.setattr("quotorch._torch.devices.reads_are_free", lambda _: False)
        train([branch_free], build([branch_free.weight]))
        close(compiled.weight, eager.weight)
        close(branch_free.weight, eager.weight)

    def test_an_average_and_a_spoiled_weight_end_on_the_manifold(self, kind):
        layer = kind.layer()
        optimizer = qt.optim.RiemannianAdam(layer.parameters(), lr=0.1)
        average = AveragedModel(layer, avg_fn=qt.optim.averaging_fn(layer))
        for _ in range(3):
            train([layer], optimizer, steps=1)
            average.update_parameters(layer)
        assert qt.verify.check_model(average.module).passed
        assert (average.module.weight - layer.weight).norm() > 0.01
        with pytest.warns(UserWarning, match="is not on"):
            layer.load_state_dict({"weight": 1.005 * layer.weight}, strict=False)
        train([layer], optimizer, steps=1)
        assert qt.verify.check_model(layer).passed

    def test_a_plain_optimizer_keeps_the_constraint_and_its_state_carries_over(self, kind):
        layer = kind.layer()
        train([layer], theirs := torch.optim.Adam(layer.parameters()))
        assert qt.verify.check_model(layer).passed
        ours = qt.optim.RiemannianAdam(layer.parameters())
        ours.load_state_dict(theirs.state_dict())
        train([layer], ours)
        assert qt.verify.check_model(layer).passed

    @pytest.mark.slow
    def test_5000_steps_do_not_drift_and_adams_is_about_as_long_as_torchs(self, kind):
        start, gradient, _ = kind.draw(64, 16, dtype=torch.float32)
        point, plain = (
            geoopt.ManifoldParameter(start.clone(), kind.manifold),
            torch.nn.Parameter(start.clone()),
        )
        point.grad = plain.grad = gradient
        qt.optim.RiemannianAdam([point]).step(), torch.optim.Adam([plain]).step()
        assert 0.9 < (point - start).norm() / (plain - start).norm() < 1.1
        optimizer = qt.optim.RiemannianSGD([point], lr=0.01, momentum=0.9)
        for _ in range(5000):
            point.grad.normal_()
            optimizer.step()
        assert drift(point) < 1e-5


@pytest.mark.parametrize("name", ["grassmann", "rotations"])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_16_bit_weights_train(name, narrow):
    layer = KINDS[name].layer(narrow)
    start = layer.weight.detach().clone()
    train([layer], qt.optim.RiemannianAdam([layer.weight], lr=0.05))
    assert (wide(layer.weight) - start).norm() > 0.1
    assert qt.verify.check_model(layer).passed


def test_an_average_of_subspaces_ignores_their_bases():
    x = Grassmann().random(6, 2, dtype=torch.complex128)
    close(Grassmann().blend(x, x @ Grassmann().random(2, 2, dtype=x.dtype), 0.5), x)


@pytest.mark.parametrize("length", [1e-3, 0.1, 0.5, 30.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(330, 300), (1024, 129)], ids=["full blocks", "two halves"])
def test_a_wide_step_by_blocks_is_householders_qr(length, dtype, shape):
    x = torch.linalg.qr(torch.randn(shape, dtype=dtype)).Q
    y = x + length / 18 * (330 / shape[0]) ** 0.5 * qt.manifolds.Stiefel().proju(x, torch.randn_like(x))
    BlockedQR(Stiefel(), x)._write_q_factor_(y)
    expected = Stiefel().retr(y.to(torch.complex128), torch.zeros_like(y))
    assert (x - expected).abs().max() < (1e-6 if length < 1 else 1e-4)
    assert drift(x) < 3e-6
