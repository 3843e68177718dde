"""Apple's GPUs, imitated by a CPU tensor that says it is on one and refuses what they lack."""

import pytest
import torch

import quotorch as qt
from quotorch._geometry.steps import step_at
from quotorch.manifolds import Grassmann, Quotient, SpecialOrthogonal, Stiefel
from tests.helpers import close

LACKING = {"linalg_qr", "linalg_svd", "linalg_svdvals", "linalg_eigh", "linalg_matrix_exp", "matrix_exp"}


class OnMPS(torch.Tensor):
    is_mps, is_cpu = True, False

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ not in LACKING, f"MPS has no {function.__name__}"
        result = super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            assert getattr(result, "dtype", None) != torch.float64, "MPS has no float64"
        return result


@pytest.mark.parametrize(
    "manifold", [Stiefel(), Grassmann(), SpecialOrthogonal(), Quotient(metric="euclidean")]
)
def test_what_mps_lacks_runs_on_the_cpu(manifold):
    shape = (5, 5) if isinstance(manifold, SpecialOrthogonal) else (9, 4)
    x, noise = manifold.random(*shape).data.as_subclass(torch.Tensor), torch.randn(shape) / 10
    step, there = manifold.proju(x, noise), x.as_subclass(OnMPS)
    with pytest.raises(AssertionError, match="MPS has no"):
        torch.linalg.qr(there)
    close(manifold.projx(there + noise).cpu(), manifold.projx(x + noise))
    close(manifold.expmap(there, step.as_subclass(OnMPS)).cpu(), manifold.expmap(x, step))


@pytest.mark.parametrize("manifold", [Stiefel(), Grassmann(), Quotient()])
def test_a_default_step_needs_nothing_that_mps_lacks(manifold):
    x, gradient = manifold.random(9, 4).data.as_subclass(torch.Tensor), torch.randn(9, 4)
    points = [x.clone(), x.clone().as_subclass(OnMPS)]
    for point in points:
        step = step_at(manifold, point)
        step.retract_(step.project_(step.gradient(gradient.clone().as_subclass(type(point)))), -0.1)
    close(points[1].cpu(), points[0])


def test_the_quotient_projects_on_the_cpu():
    x, u = Quotient().random(9, 4).data.as_subclass(torch.Tensor), torch.randn(9, 4)
    step = step_at(Quotient(), x.as_subclass(OnMPS), projects=True)
    close(step.project_(u.clone().as_subclass(OnMPS)).cpu(), Quotient().proju(x, u))


def test_the_scores_are_found_on_the_cpu():
    x, labels = torch.randn(40, 6).sign(), torch.arange(40) % 4  # ties, which float64 settles
    assert qt.evaluation.retrieval(x.as_subclass(OnMPS), labels) == qt.evaluation.retrieval(x, labels)
