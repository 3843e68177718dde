"""The quotient past convergence, on problems whose best point has a lower rank than p."""

import geoopt
import pytest
import torch

import quotorch as qt
from quotorch._geometry.steps import step_at, step_by_formulas
from quotorch.manifolds import Quotient
from tests.helpers import close, conditioned

OPTIONS = {"SGD": {"lr": 0.01, "momentum": 0.9}, "Adam": {"lr": 3e-3}, "RMSprop": {"lr": 3e-3}}


def losses_of(point, kind, options, targets, steps):
    optimizer, losses = kind([point], **options), []
    with torch.no_grad():
        for _ in range(steps):
            residual = point @ point.mT - targets
            point.grad = residual @ point
            losses.append(residual.square().sum((-2, -1)) / 4)
            optimizer.step()
    return torch.stack(losses)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("shape", [(16, 6), (5, 16, 6)], ids=["alone", "every missing rank"])
def test_a_converged_fit_stays_converged(name, shape, dtype, device):
    start, factor = torch.randn(2, *shape, dtype=dtype, device=device) / 4
    ranks = torch.tensor(2) if len(shape) == 2 else torch.tensor([0, 1, 3, 4, 5]).view(5, 1, 1)
    factor = factor * (torch.arange(6) < ranks).to(device)
    ours, theirs = (
        losses_of(point, kind, OPTIONS[name], factor @ factor.mT, 3000)[1000:].amax(0)
        for point, kind in [
            (geoopt.ManifoldParameter(start.clone(), Quotient()), getattr(qt.optim, f"Riemannian{name}")),
            (torch.nn.Parameter(start.clone()), getattr(torch.optim, name)),
        ]
    )
    assert (ours < (10 * theirs).clamp_min(1e-4)).all()


def test_a_force_that_holds_a_direction_at_zero_does_not_throw_it_back(dtype):
    """The target has negative eigenvalues, so the residual never vanishes, and undamped ∇G⁻¹ diverges."""
    values = torch.tensor([1.0, 0.5, -0.2, -0.4, -0.6, -1.0], dtype=dtype)
    point = geoopt.ManifoldParameter(Quotient().random(6, 4, dtype=dtype))
    losses = losses_of(point, qt.optim.RiemannianSGD, {"lr": 0.1, "momentum": 0.5}, values.diag(), 900)
    close(losses[500:], values.clamp_max(0).square().sum().expand(400) / 4, 1e-5)


@pytest.mark.parametrize("p", [4, 60], ids=["by LAPACK", "by torch"])
@pytest.mark.parametrize("condition", [3.0, 1e9])
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("step", [step_at, step_by_formulas], ids=["kernel", "formula"])
def test_the_damped_gradient_is_bounded_and_descends(step, p, condition, size, dtype):
    x, euclidean = conditioned(80, p, condition=condition).to(dtype), size * torch.randn(80, p, dtype=dtype)
    found = step(Quotient(), x).gradient(euclidean).double()
    _, singular, right = torch.linalg.svd(x.double(), full_matrices=False)
    turned = euclidean.double() @ right.mT
    damping = (turned / singular).norm()
    assert (found * euclidean).sum() > 0
    assert found.norm() <= damping.sqrt() / 2
    if condition == 3.0:
        least = torch.finfo(dtype).eps * (4 * singular.square().sum() if step is step_at else 1)
        expected = turned / (singular.square() + max(damping, least)) @ right
        close(found, expected, 3000 * torch.finfo(dtype).eps, scale=expected.abs().max())
