"""Random inputs and comparisons that the tests share."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st

import quotorch as qt

METRICS = {"scale-invariant": -1, "euclidean": 0, "preconditioned": 1}
RETRACTIONS = ["qr", "polar", "cayley"]
QUOTIENTS = [pytest.param(qt.manifolds.Quotient(metric=name), id=name) for name in METRICS]
STIEFELS = [pytest.param(qt.manifolds.Stiefel(retraction=name), id=name) for name in RETRACTIONS]
FRAMES = [*STIEFELS, pytest.param(qt.manifolds.Grassmann(), id="grassmann")]
MANIFOLDS = QUOTIENTS + FRAMES
OPTIMIZERS = [
    pytest.param(lambda params, **more: qt.optim.RiemannianSGD(params, 0.02, momentum=0.9, **more), id="sgd"),
    pytest.param(lambda params, **more: qt.optim.RiemannianAdam(params, 0.02, **more), id="adam"),
    pytest.param(lambda params, **more: qt.optim.RiemannianRMSprop(params, 0.005, **more), id="rmsprop"),
]


def close(actual, expected, tolerance=None, *, scale=None):
    """Equal up to ``tolerance`` times the larger magnitude; by default, a few hundred roundings."""
    actual, expected = torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach()
    if tolerance is None:
        tolerance = 300 * torch.finfo(actual.dtype).eps
    scale = max(float(expected.abs().max()), 1.0) if scale is None else float(scale)
    torch.testing.assert_close(
        wide(actual.cpu()), wide(expected.cpu()), atol=tolerance * scale, rtol=0, check_stride=False
    )


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float64))


def is_quotient(manifold):
    return isinstance(manifold, qt.manifolds.Quotient)


def orthonormal(*shape):
    return torch.linalg.qr(torch.randn(*shape, dtype=torch.float64)).Q


def conditioned(*shape, condition):
    p = shape[-1]
    singular = condition ** -torch.linspace(0, 1, p, dtype=torch.float64)
    return (orthonormal(*shape) * singular) @ orthonormal(*shape[:-2], p, p)


def drift(matrix):
    """How far from orthonormal the shorter side of a matrix is."""
    matrix = wide(matrix.detach())
    gram = matrix.mH @ matrix if matrix.shape[-2] >= matrix.shape[-1] else matrix @ matrix.mH
    return float((gram - torch.eye(gram.shape[-1], device=gram.device)).abs().max())


@dataclass
class Case:
    shape: tuple
    seed: int

    def draw(self, manifold, dtype, device, condition=3.0):
        """A point, two ambient vectors and an orthogonal p×p matrix."""
        torch.manual_seed(self.seed)
        x = conditioned(*self.shape, condition=condition if is_quotient(manifold) else 1.0)
        u, v = torch.randn(2, *self.shape, dtype=torch.float64)
        rotation = orthonormal(self.shape[-1], self.shape[-1])
        return [tensor.to(device, dtype) for tensor in (x, u, v, rotation)]


@st.composite
def cases(draw):
    n = draw(st.integers(2, 12))
    p = draw(st.one_of(st.just(1), st.just(n), st.integers(1, n)))
    batch = draw(st.sampled_from([(), (3,), (2, 2)]))
    return Case((*batch, n, p), draw(st.integers(0, 2**31)))


def small_model(**factory):
    """Every kind of constrained weight among plain ones. It takes (batch, 2, 5, 5)."""
    nn = torch.nn
    return nn.Sequential(
        qt.nn.constrain(nn.Conv2d(2, 4, 3, **factory), qt.manifolds.Stiefel()),
        nn.Tanh(),
        qt.nn.StiefelConv2d(4, 6, 2, groups=2, **factory),
        nn.Flatten(),
        nn.Linear(24, 10, **factory),
        qt.nn.StiefelLinear(10, 8, bias=True, **factory),
        qt.nn.QuotientLinear(8, 3, **factory),
    )


def small_batch(size=12, seed=0):
    inputs = torch.randn(size, 2, 5, 5, generator=torch.Generator().manual_seed(seed))
    return inputs, torch.arange(size) % 3


def model_drift(model):
    """The worst drift of `small_model`'s three Stiefel weights, reshaped here and not by the library."""
    first, grouped, linear = (model[index].weight for index in (0, 2, 5))
    return max(drift(first.reshape(4, 18)), drift(grouped.reshape(2, 3, 8)), drift(linear))


def train(model, optimizer, steps=3):
    weight = next(model.parameters())
    for step in range(steps):
        inputs, labels = small_batch(seed=step)
        optimizer.zero_grad()
        qt.losses.NCALoss()(model(inputs.to(weight.device, weight.dtype)), labels).backward()
        optimizer.step()
    return model


def same_weights(model, other, tolerance=None):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        close(ours, theirs, tolerance)
