"""Oblique, PositiveDefinite, GeneralizedStiefel and FixedRank, against pymanopt, SciPy and closed forms."""

import copy
import io
import pickle

import geoopt
import pymanopt
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import quotorch as qt
from quotorch.manifolds import (
    FixedRank,
    GeneralizedStiefel,
    Oblique,
    PositiveDefinite,
    SpecialOrthogonal,
    Stiefel,
)
from quotorch.optim import minimize
from tests.conftest import needs_cuda
from tests.helpers import OPTIMIZERS, close, orthonormal
from tests.nn.tiny_models import manifolds, tiny
from tests.optim.problems import each_method, point, randn, symmetric

B = torch.eye(7).double() * torch.arange(1, 8) + 0.5
CASES = {
    "rows": (Oblique(), (7, 3)),
    "columns": (Oblique(dim=-2), (3, 7)),
    "definite": (PositiveDefinite(), (4, 4)),
    "generalized": (GeneralizedStiefel(B), (7, 3)),
    "fixed rank": (FixedRank(rows=5), (9, 2)),
}
each_manifold = pytest.mark.parametrize(("manifold", "shape"), CASES.values(), ids=CASES)


def seen(manifold, x):
    """What a cost may depend on."""
    left, right = manifold.factors(x) if isinstance(manifold, FixedRank) else (x, None)
    return left if right is None else left @ right.mT


@each_manifold
@pytest.mark.parametrize("batch", [(), (2,)])
def test_it_passes_the_checks(manifold, shape, batch, dtype, device):
    report = qt.verify.check_manifold(manifold, (*batch, *shape), dtype=dtype, device=device, steps=20)
    assert report, report


@pytest.mark.parametrize(
    "manifold", [Oblique(), GeneralizedStiefel(B + 0.2j * (B.triu(1) - B.tril(-1)))], ids=str
)
def test_complex_points_pass_them_too(manifold, device):
    assert qt.verify.check_manifold(manifold, (7, 2), dtype=torch.complex128, device=device, steps=20)


@each_manifold
@needs_cuda
@given(seed=st.integers(0, 99), length=st.floats(1e-3, 1))
def test_the_formulas_on_a_gpu_equal_those_on_the_cpu(manifold, shape, seed, length):
    torch.manual_seed(seed)
    x, y = manifold.random(2, *shape, dtype=torch.float64).data.as_subclass(torch.Tensor)
    u, manifold = manifold.proju(x, length * randn(*shape)), copy.deepcopy(manifold)
    given = {"proju": (x, y), "egrad2rgrad": (x, y), "retr": (x, u), "transp": (x, y, u), "inner": (x, u)}
    for name, arguments in given.items():
        found = getattr(manifold, name)(*(one.cuda() for one in arguments))
        assert found.is_cuda
        close(found, getattr(manifold, name)(*arguments), 1e-9)


@pytest.mark.parametrize("kind", ["oblique", "definite"])
@given(n=st.integers(2, 6), seed=st.integers(0, 99))
def test_the_formulas_equal_pymanopts(kind, n, seed):
    torch.manual_seed(seed)
    ours, theirs = {
        "oblique": (Oblique(dim=-2), pymanopt.manifolds.Oblique(n, n)),
        "definite": (PositiveDefinite(), pymanopt.manifolds.SymmetricPositiveDefinite(n)),
    }[kind]
    x, y = ours.random(2, n, n, dtype=torch.float64).data.as_subclass(torch.Tensor)
    u = ours.proju(x, noise := randn(n, n) / 2)
    for mine, its, other in [
        *[
            (ours.proju, theirs.projection, noise),
            (ours.retr, theirs.retraction, u),
            (ours.expmap, theirs.exp, u),
        ],
        *[(ours.logmap, theirs.log, y), (ours.dist, theirs.dist, y), (ours.norm, theirs.norm, u)],
        (ours.egrad2rgrad, theirs.euclidean_to_riemannian_gradient, noise),
    ]:
        close(mine(x, other), its(x.numpy(), other.numpy()), 1e-7)


@each_manifold
def test_the_retraction_and_the_projection_are_differentiable(manifold, shape):
    x, u = manifold.random(shape, dtype=torch.float64).data.as_subclass(torch.Tensor), randn(*shape) / 9

    def moved(x, u):
        x = (x + x.T) / 2 if isinstance(manifold, PositiveDefinite) else x
        return manifold.retr(x, manifold.proju(x, u))

    assert torch.autograd.gradcheck(moved, (x.requires_grad_(), u.requires_grad_()))


@each_manifold
@pytest.mark.parametrize("build", OPTIMIZERS)
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_the_optimizers_train_from_noise_stay_on_it_and_resume_exactly(manifold, shape, build, precision):
    target = seen(manifold, manifold.random(shape).data.as_subclass(torch.Tensor))

    def trained(points, optimizer, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := sum((seen(manifold, x.float()) - target).square().sum() for x in points)).backward()
            optimizer.step()
        return loss

    points = [geoopt.ManifoldParameter(torch.randn(shape).to(precision), manifold=manifold) for _ in range(2)]
    optimizer = build(points, weight_decay=1e-3)
    first = trained(points, optimizer, 2)
    torch.save(optimizer.state_dict(), saved := io.BytesIO())
    twins = pickle.loads(pickle.dumps(points))
    resumed = build(twins, weight_decay=1e-3)
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert trained(points, optimizer, 60) == trained(twins, resumed, 60) < 0.8 * first
    assert all(manifold.check_point_on_manifold(x) for x in points)


@pytest.mark.slow
@each_manifold
def test_a_compiled_step_equals_the_eager_one(manifold, shape):
    torch.compiler.reset()
    points = [point(manifold, *shape, dtype=torch.float32)]
    points.append(copy.deepcopy(points[0]))
    for x, wrap in zip(points, (lambda step: step, torch.compile(backend="aot_eager")), strict=True):
        step, x.grad = wrap(qt.optim.RiemannianSGD([x], lr=0.1, momentum=0.9).step), torch.ones(shape).tril()
        for _ in range(2):
            step()
    close(*points)


def test_points_under_different_matrices_are_never_stacked():
    points = [point(GeneralizedStiefel(factor * B), 7, 3) for factor in (1, 4)]
    optimizer = qt.optim.RiemannianAdam(points, lr=0.1)
    for _ in range(3):
        points[0].grad, points[1].grad = randn(2, 7, 3)
        optimizer.step()
    for factor, x in zip((1, 4), points, strict=True):
        close(x.T @ (factor * B) @ x, torch.eye(3))


@each_method
def test_generalized_eigenvalues(method):
    matrix, x = symmetric(7), point(GeneralizedStiefel(B), 7, 3)
    result = minimize(lambda: (x * (matrix @ x)).sum(), x, method=method)
    assert (result.converged, result.value) == (
        True,
        pytest.approx(scipy.linalg.eigvalsh(matrix, B)[:3].sum()),
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_condition_of_a_fixed_rank_fit_does_not_matter(seed):
    torch.manual_seed(seed)
    target = orthonormal(300, 5) * (250 * torch.logspace(0, -3, 5)) @ orthonormal(200, 5).T
    weights, manifold = 0.1 + torch.rand(300, 200), FixedRank(rows=300)
    x = geoopt.ManifoldParameter(0.2 * randn(500, 5), manifold=manifold)
    result = minimize(lambda: (weights * (seen(manifold, x) - target).square()).sum(), x)
    assert (result.converged, result.iterations < 120) == (True, True)
    assert (seen(manifold, x) - target).norm() < 1e-7 * target.norm()


@each_method
def test_the_karcher_mean_from_the_identity(method):
    manifold = PositiveDefinite()
    pair, x = (
        manifold.random(2, 4, 4, dtype=torch.float64).data * 9,
        geoopt.ManifoldParameter(torch.eye(4).double(), manifold),
    )
    matrices = torch.cat([pair, torch.eye(4)[None]])
    assert minimize(
        lambda: (torch.tensor([1, 1, 0]) * manifold.dist(x, matrices).square()).sum(), x, method=method
    ).converged
    close(x, pair[0].numpy() @ scipy.linalg.sqrtm((pair[0].inverse() @ pair[1]).numpy()), 1e-6)


def test_distance_and_logarithm_have_gradients_at_repeated_eigenvalues():
    manifold, x = PositiveDefinite(), torch.eye(3).double().requires_grad_()
    for method in (manifold.dist, manifold.logmap):
        assert torch.autograd.gradcheck(
            lambda x, method=method: method((x + x.T) / 2, 2 * torch.eye(3).double()), x
        )


@pytest.mark.parametrize("build", OPTIMIZERS)
def test_training_towards_a_singular_matrix_stays_definite(build):
    x = point(PositiveDefinite(), 4, 4, dtype=torch.float32)
    optimizer, direction = build([x]), torch.randn(4)
    optimizer.param_groups[0]["lr"] = 0.2
    for _ in range(400):
        x.grad = (
            torch.linalg.inv(x.detach().double()).float()
            @ direction.outer(direction)
            @ torch.linalg.inv(x.detach().double()).float()
        )
        x.grad /= (x @ x.grad).trace().abs().item()
        optimizer.step()
    assert torch.linalg.eigvalsh(x.double())[0] > 0


def test_layers_keep_their_rows_columns_and_definiteness_through_restore(tmp_path):
    model = tiny("bert")
    qt.nn.constrain(model.classifier, Oblique())
    qt.nn.constrain(model.bert.encoder.layer[1].output.dense, Oblique(dim=-2))
    qt.nn.constrain(model.bert.pooler.dense, PositiveDefinite())
    close(model.classifier.weight.norm(dim=1), torch.ones(2))
    assert model.bert.encoder.layer[1].output.dense.weight.norm(dim=0).allclose(torch.ones(()))
    model.save_pretrained(tmp_path)
    loaded = qt.nn.restore(type(model).from_pretrained(tmp_path))
    assert manifolds(loaded) == manifolds(model)
    assert qt.verify.check_model(loaded)


def test_the_logarithm_just_short_of_half_a_turn_is_as_accurate_as_its_input():
    turn = Rotation.from_rotvec(torch.tensor([1.0, 2, 2]).double().numpy() / 3 * (torch.pi - 1e-5))
    found = SpecialOrthogonal().logmap(torch.eye(3), torch.from_numpy(turn.as_matrix()).float())
    close(torch.stack([found[2, 1], found[0, 2], found[1, 0]]), turn.as_rotvec(), 1e-6)


@pytest.mark.parametrize("retraction", ["qr", "polar", "cayley"])
def test_a_huge_step_keeps_a_square_points_determinant(retraction):
    for _ in range(10):
        x = point(Stiefel(retraction=retraction), 5, 5, dtype=torch.float32)
        sign, x.grad = x.det().sign(), torch.randn(5, 5)
        assert x.manifold.retr(x, 1e8 * x.manifold.proju(x, x.grad)).det().sign() == sign
        qt.optim.RiemannianSGD([x], lr=1e8).step()
        assert x.det().sign() == sign


@pytest.mark.parametrize("count", [1, 2])
def test_a_zero_layer_under_a_warm_up_is_refused_at_its_first_real_step(count):
    weights = [qt.nn.QuotientLinear(6, 2).weight for _ in range(count)]
    optimizer = qt.optim.RiemannianAdam(weights, lr=0.0)
    for weight in weights:
        weight.grad = weight.data.zero_().clone()
    for _ in range(2):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 1e-3
    with pytest.raises(ValueError, match="rank-deficient"):
        optimizer.step()
