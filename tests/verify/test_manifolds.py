"""`check_manifold` passes right geometries: ours, a user's and geoopt's."""

import math

import geoopt
import pytest
import torch

from quotorch._geometry.weights import WeightManifold
from quotorch.manifolds import Quotient, Stiefel
from quotorch.verify._group import Layout
from tests.helpers import MANIFOLDS, close, conditioned, orthonormal
from tests.verify.helpers import Globe, Grassmann, check, check_only, faulty


def skipped(report):
    """Apart from the rows of methods and kernels that this manifold does not have."""
    stepping = ("second moment", "damped gradient", "kernel", "geodesics")
    skipped = [row for row in report.checks if row.verdict == "skipped"]
    return [row.name for row in skipped if row.name not in stepping and "optimizers call" not in row.note]


@pytest.mark.slow
@pytest.mark.parametrize("manifold", MANIFOLDS)
def test_no_false_alarms(manifold, dtype, device, request):
    shapes = [(4, 1), (3, 3), (2, 5, 2)] if dtype == torch.float32 else [(2, 3, 3)]  # less room in float32
    for index, shape in enumerate(shapes):
        seed = sum(request.node.name.encode()) * len(shapes) + index  # another for each case
        report = check(manifold, shape, dtype=dtype, device=device, seed=seed)
        assert report.passed, report
        if isinstance(manifold, Quotient):
            assert skipped(report) == (["horizontal vs vertical"] if shape[-1] == 1 else [])


@pytest.mark.slow
def test_no_false_alarms_over_seeds():
    reports = [check(Globe(), (2 + seed % 3,), dtype=torch.float32, seed=seed) for seed in range(20)]
    assert [report for report in reports if not report.passed] == []
    assert len({report["retraction first order"].curve.errors for report in reports}) == 20


@pytest.mark.parametrize(("retraction", "slope"), [("qr", 2), ("polar", 3), ("cayley", 2)])
def test_the_order_of_each_retraction(retraction, slope):
    name = "retraction second order"
    row = check_only(name, Stiefel(retraction=retraction), order=2)[name]
    assert row.curve.slope == pytest.approx(slope, abs=0.05)
    assert row.verdict == ("passed" if slope == 3 else "failed")


def test_a_users_quotient_names_its_group_or_its_dimension():
    unnamed = check(Grassmann(), (5, 2))
    assert unnamed.failures == ["projection rank"]
    assert "give group=" in unnamed["projection rank"].note
    assert check(Grassmann(), (5, 2), dimension=6).passed
    named = check(Grassmann(), (5, 2), group="orthogonal")
    assert named.passed
    assert skipped(named) == []


def test_a_group_given_as_a_function():
    def turn(x, t):
        """Multiply a complex vector, stored as pairs, by a random phase."""
        angle = t * torch.randn((), dtype=x.dtype)
        return x * angle.cos() + times_i(x) * angle.sin()

    def times_i(x):
        return torch.stack([-x[1::2], x[::2]], -1).flatten()

    def horizontal(self, x, u):
        return Globe.proju(self, x, u) - times_i(x) * (times_i(x) @ u)

    projective = check(faulty(Globe, proju=horizontal), (6,), group=turn)
    assert projective.passed
    assert skipped(projective) == []
    assert check(Globe(), (6,), group=turn).failures == ["projection rank", "horizontal vs vertical"]


@pytest.mark.slow
def test_a_grouped_convolutions_weight():
    report = check(WeightManifold(Quotient(), (4, 1, 2, 2), transposed=True, groups=2), (4, 1, 2, 2))
    assert report.passed
    assert report["projection rank"].note == "rank 14 for dimension 14"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manifold", "shape", "options"),
    [
        (Stiefel(), (2, 128, 16), {}),
        (Stiefel(), (600, 16), {"dimension": 600 * 16 - 136}),
        (Quotient(), (128, 16), {}),
        (Grassmann(), (128, 9), {"dimension": 119 * 9}),
        (Quotient(metric="euclidean"), (400, 3), {"group": lambda x, t: Layout(None).rotate(x, t)}),
    ],
)
def test_no_false_alarms_at_large_points(manifold, shape, options, dtype):
    report = check(manifold, shape, dtype=dtype, **options)
    assert report.passed, report
    assert report["projection rank"].verdict == "passed"


@pytest.mark.slow
def test_a_rank_that_cannot_be_told_does_not_pass():
    report = check(Grassmann(), (3000, 3), dimension=2997 * 3)
    assert (report.passed, report.failures) == (False, [])
    assert str(report).endswith("undecided on projection rank")


def test_a_scaled_manifold_does_not_step_by_its_bases_kernel():
    assert check(geoopt.Scaled(Stiefel(), 2.0))["kernel"].verdict == "skipped"


@pytest.mark.slow
def test_a_chosen_point_sets_the_dtype_and_is_left_alone():
    point = conditioned(6, 3, condition=10).float()
    before = point.clone()
    report = check(Quotient(), (6, 3), point=point)
    assert report.passed
    assert "float32" in report.title
    assert torch.equal(point, before)


def test_what_cannot_apply_is_skipped_with_its_reason():
    report = check(faulty(Globe, transp=geoopt.Manifold.transp), (2000,))
    assert report.passed
    assert report["transport tangency"].note == "the manifold has no transport"
    assert len(skipped(report)) == 6
    assert "no direction" in check(Stiefel(), (1, 1))["gradient"].note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (3, 5)}, "p = 5 exceeds n = 3"),
        ({"shape": 5}, "tuple of positive whole numbers"),
        ({"dtype": torch.bfloat16}, "float32 or torch.float64"),
        ({"group": "unitary"}, "unknown group"),
        ({"order": 3}, "give 1 or 2"),
        ({"steps": 0}, "steps is 0"),
        ({"tolerance": math.nan}, "tolerance is nan"),
        ({"point": torch.eye(3)}, "not a tensor of shape"),
        ({"device": "meta"}, "holds no numbers"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        check(Stiefel(), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manifold", "shape", "failures"),
    [
        (geoopt.Sphere(), (2, 5), []),
        (geoopt.EuclideanStiefel(), (5, 3), []),
        (geoopt.SymmetricPositiveDefinite(), (3, 3), []),
        (geoopt.CanonicalStiefel(), (5, 3), ["projection idempotent", "retraction first order"]),
    ],
    ids=["sphere", "euclidean-stiefel", "spd", "canonical-stiefel"],
)
def test_geoopts_manifolds(manifold, shape, failures, dtype):
    assert check(manifold, shape, dtype=dtype).failures == failures


def test_the_failures_of_geoopts_canonical_stiefel_are_real():
    manifold, x = geoopt.CanonicalStiefel(), orthonormal(5, 3)
    noise = torch.randn(3, 3, dtype=torch.float64)
    u = x @ (noise - noise.T)
    assert manifold.check_vector_on_tangent(x, u)
    close(manifold.proju(x, u), 2 * u)
    _, velocity = torch.autograd.functional.jvp(lambda v: manifold.retr(x, v), torch.zeros_like(u), u)
    close(velocity, 2 * u)
