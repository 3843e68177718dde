"""What must hold on every manifold, for every metric, retraction, dtype and device."""

import geoopt
import pytest
import torch
from hypothesis import example, given

import quotorch as qt
from tests.helpers import FRAMES, MANIFOLDS, METRICS, QUOTIENTS, Case, cases, close, drift


def for_all_shapes(test):
    return example(case=Case((7, 1), 0))(example(case=Case((5, 5), 0))(given(case=cases())(test)))


@pytest.mark.parametrize("manifold", MANIFOLDS)
class TestEveryManifold:
    @for_all_shapes
    def test_projection_is_idempotent_and_self_adjoint(self, manifold, dtype, device, case):
        x, u, v, _ = case.draw(manifold, dtype, device)
        projected = manifold.proju(x, u)
        close(manifold.proju(x, projected), projected)
        size = (manifold.norm(x, u) * manifold.norm(x, v)).max()
        close(manifold.inner(x, projected, v), manifold.inner(x, u, manifold.proju(x, v)), scale=size)

    @for_all_shapes
    def test_gradient_represents_the_derivative(self, manifold, dtype, device, case):
        x, u, v, _ = case.draw(manifold, dtype, device)
        tangent = manifold.proju(x, v)
        derivative = (u * tangent).sum((-2, -1))
        close(manifold.inner(x, manifold.egrad2rgrad(x, u), tangent), derivative, scale=u.norm() * v.norm())

    @for_all_shapes
    def test_retraction_lands_on_the_manifold_and_transport_is_tangent(self, manifold, dtype, device, case):
        x, u, v, _ = case.draw(manifold, dtype, device)
        step, vector = 0.01 * manifold.proju(x, u), manifold.proju(x, v)
        y, moved = manifold.retr_transp(x, step, vector)
        manifold.assert_check_vector_on_tangent(y, moved)
        close(y, manifold.retr(x, step))
        if manifold.reversible:
            close(manifold.inner(y, moved), manifold.inner(x, vector))
        else:
            close(moved, manifold.transp(x, y, vector))
        close(manifold.retr(x, 0 * step), x)

    @for_all_shapes
    def test_projection_and_gradient_commute_with_rotation(self, manifold, dtype, device, case):
        x, u, _, rotation = case.draw(manifold, dtype, device)
        for operation in (manifold.proju, manifold.egrad2rgrad):
            close(operation(x @ rotation, u @ rotation), operation(x, u) @ rotation)

    @for_all_shapes
    def test_a_batch_equals_its_members(self, manifold, dtype, device, case):
        x, u, _, _ = (t.reshape(-1, *t.shape[-2:]) for t in case.draw(manifold, dtype, device))
        step = manifold.proju(x, u)
        for operation in (manifold.retr, manifold.egrad2rgrad, manifold.inner):
            close(operation(x, step), torch.stack([operation(*pair) for pair in zip(x, step, strict=True)]))
        close(manifold.proju(x[0], u)[-1], manifold.proju(x[0], u[-1]))

    def test_retraction_starts_along_its_vector(self, manifold):
        x, u, _, _ = Case((9, 4), 0).draw(manifold, torch.float64, "cpu")
        u = manifold.proju(x, u)
        close((manifold.retr(x, 1e-6 * u) - manifold.retr(x, -1e-6 * u)) / 2e-6, u, 1e-8)

    @pytest.mark.slow
    @pytest.mark.parametrize("condition", [1.0, 3.0], ids=["repeated-eigenvalues", "distinct"])
    def test_gradcheck(self, manifold, device, condition):
        x, u, v, _ = Case((2, 4, 3), 0).draw(manifold, torch.float64, device, condition)
        inputs = (x.requires_grad_(), (0.1 * manifold.proju(x, u)).detach().requires_grad_())
        for operation in (manifold.proju, manifold.egrad2rgrad, manifold.retr, manifold.inner):
            assert torch.autograd.gradcheck(operation, inputs)
        assert torch.autograd.gradcheck(lambda x, u: manifold.transp(x, x + u, v), inputs)
        assert torch.autograd.gradcheck(manifold.projx, inputs[:1])
        assert torch.autograd.gradgradcheck(manifold.egrad2rgrad, inputs)

    @pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
    def test_16_bit_points_and_autocast_use_float32(self, manifold, device, narrow):
        x, u, _, _ = Case((40, 6), 0).draw(manifold, torch.float32, device)
        u = 0.1 * manifold.proju(x, u)
        expected = manifold.retr(x, u)
        result = manifold.retr(x.to(narrow), u.to(narrow))
        assert result.dtype == narrow
        assert manifold.check_point_on_manifold(result)
        close(result, expected, 2 * torch.finfo(narrow).eps)
        with torch.autocast(device.type, narrow):
            assert torch.equal(manifold.retr(x, u), expected)

    def test_no_n_by_n_matrix(self, manifold):
        x = manifold.random(300_000, 2)  # an n×n matrix would take 360 GB
        y, moved = manifold.retr_transp(x, *manifold.proju(x, torch.randn(2, 300_000, 2) / 1000))
        manifold.assert_check_vector_on_tangent(y, moved)

    @pytest.mark.slow
    @pytest.mark.parametrize("optimizer", [geoopt.optim.RiemannianSGD, geoopt.optim.RiemannianAdam])
    def test_geoopt_optimizers_find_the_principal_subspace(self, manifold, optimizer):
        target = torch.diag(torch.tensor([1.0, 1.0, 0, 0, 0, 0]))
        x = geoopt.ManifoldParameter(manifold.random(6, 2))
        options = {"momentum": 0.5} if optimizer is geoopt.optim.RiemannianSGD else {}
        steps = optimizer([x], lr=0.05, stabilize=50, **options)
        for _ in range(400):
            steps.zero_grad()
            (x @ x.T - target).square().sum().backward()
            steps.step()
        close(x @ x.T, target, 5e-3)

    def test_bad_points_are_explained(self, manifold):
        with pytest.raises(ValueError, match=r"p = 8 exceeds n = 3.*transpose"):
            geoopt.ManifoldParameter(torch.randn(3, 8), manifold=manifold)
        deficient = torch.randn(8, 2) @ torch.randn(2, 3)
        for check in (manifold.projx, manifold.assert_check_point_on_manifold):
            with pytest.raises(ValueError, match=r"rank 2 for p = 3.*random"):
                check(deficient)
            with pytest.raises(ValueError, match="NaN"):
                check(torch.full((8, 3), torch.nan))
        assert not manifold.check_vector_on_tangent(manifold.random(8, 3), torch.randn(8, 3))


@pytest.mark.parametrize("manifold", QUOTIENTS)
class TestQuotient:
    @for_all_shapes
    def test_horizontal_is_orthogonal_to_vertical(self, manifold, dtype, device, case):
        x, u, v, rotation = case.draw(manifold, dtype, device)
        horizontal, vertical = manifold.proju(x, u), x @ (rotation - rotation.mT)
        overlap = manifold.inner(x, horizontal, vertical)
        close(overlap, 0 * overlap, scale=(manifold.norm(x, u) * (1 + manifold.norm(x, vertical))).max())
        close(manifold.proj_vertical(x, vertical), vertical)
        close(manifold.proju(x, v) + manifold.proj_vertical(x, v), v)

    @for_all_shapes
    def test_results_do_not_depend_on_the_representative(self, manifold, dtype, device, case):
        x, u, v, rotation = case.draw(manifold, dtype, device)
        y, v = x + 0.01 * u, manifold.proju(x, v)
        close(manifold.retr(x @ rotation, u @ rotation), manifold.retr(x, u) @ rotation)
        close(manifold.inner(x @ rotation, v @ rotation), manifold.inner(x, v))
        close(manifold.transp(x @ rotation, y, v @ rotation), manifold.transp(x, y, v))
        close(manifold.transp(x, y @ rotation, v), manifold.transp(x, y, v) @ rotation)

    @pytest.mark.parametrize("factor", [1e-6, 1e6])
    @for_all_shapes
    def test_scaling(self, manifold, dtype, device, factor, case):
        x, u, _, _ = case.draw(manifold, dtype, device)
        close(manifold.proju(factor * x, u), manifold.proju(x, u))
        degree = 2 + 2 * METRICS[manifold.metric]  # 0 for the scale-invariant metric
        close(manifold.inner(factor * x, factor * u) / factor**degree, manifold.inner(x, u))

    @for_all_shapes
    def test_ill_conditioned_points_lose_digits_only_in_proportion(self, manifold, dtype, device, case):
        condition = 1e3
        x, u, _, _ = case.draw(manifold, dtype, device, condition)
        once = manifold.proju(x, u)
        close(manifold.proju(x, once), once, condition * 300 * torch.finfo(dtype).eps)
        close(once, manifold.proju(x.double(), u.double()), condition * 30 * torch.finfo(dtype).eps)

    @pytest.mark.parametrize("smallest", [1e-5, 1e-12, 0.0])
    def test_results_stay_finite_at_rank_loss(self, manifold, dtype, device, smallest):
        x = torch.eye(7, 4, dtype=dtype, device=device)
        x[:, 2:] *= smallest
        u = torch.randn_like(x)
        for operation in (manifold.proju, manifold.egrad2rgrad, manifold.retr, manifold.inner):
            assert operation(x, u).isfinite().all()
            assert operation(0 * x, u).isfinite().all()
        assert manifold.transp(x, x + u, u).isfinite().all()
        assert manifold.egrad2rgrad(x, u).norm() <= 2 * u.norm() / torch.finfo(dtype).eps


@pytest.mark.slow
@pytest.mark.parametrize("manifold", FRAMES)
@pytest.mark.parametrize("length", [1e-3, 1.0, 30.0, 1e4])
@for_all_shapes
def test_stiefel_steps_of_any_length_stay_orthonormal(manifold, dtype, device, length, case):
    x, u, v, _ = case.draw(manifold, dtype, device)
    rank_one = u[..., :1] @ v[..., :1, :]  # the worst case for the Cholesky form
    assert drift(manifold.retr(x, length * manifold.proju(x, rank_one))) < 30 * torch.finfo(dtype).eps


def test_unknown_options_list_the_choices():
    with pytest.raises(ValueError, match=r"'bures'.*'preconditioned'"):
        qt.manifolds.Quotient(metric="bures")
    with pytest.raises(ValueError, match=r"'svd'.*'cayley'"):
        qt.manifolds.Stiefel(retraction="svd")
