"""Checks of what the optimizers run beside geoopt's methods: second moments, damping and kernels."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from quotorch._geometry.manifold import Manifold, QuotientManifold
from quotorch._geometry.steps import Step, step_at, step_by_formulas
from quotorch._geometry.weights import WeightManifold
from quotorch.verify._check import FaultError, Measure, SkipError, worst
from quotorch.verify._probe import Probe, checked, dot, gap, noise_like, pairings, size


def as_stepped(probe: Probe, x: Tensor) -> tuple[Probe, Tensor]:
    """The manifold and the point as an optimizer sees them."""
    manifold = probe.manifold
    if isinstance(manifold, WeightManifold):
        manifold, x = manifold.base, manifold.to_matrix(x)
    if not isinstance(manifold, Manifold):
        raise SkipError("the optimizers call only the methods above")
    return Probe(manifold, probe.tolerance), x


def damped_gradient(probe: Probe, x: Tensor) -> Measure:
    """The direction v must solve g(v, w) + η⟨v, w⟩ = ⟨∇, w⟩ for every w, with η zero or ‖grad‖."""
    probe, x = as_stepped(probe, x)
    if not isinstance(probe.manifold, QuotientManifold):
        raise SkipError("the optimizers follow the exact gradient")
    noise, defects = noise_like(x) * (size(x) or 1.0), []
    # Under another group than the rotations, damping has another form, and only its limit is checked.
    for scale in (1.0, 1e-3) if probe.manifold.rotates_columns else (probe.tolerance / 1000,):
        euclidean = scale * probe.call(
            "_times_metric", x, probe.call("proju", x, noise)
        )  # as that of an invariant loss
        found = checked("damped_inverse_metric", step_at(probe.manifold, x).gradient(euclidean.clone()), x)
        exact = probe.call("egrad2rgrad", x, euclidean)
        ws = [w / (size(w) or 1.0) for w in (found, euclidean, exact, *(noise_like(x) for _ in range(3)))]
        metric, wanted = pairings(probe.metric(x), [found], ws), pairings(dot, [euclidean], ws)
        lengths = probe.attempt("inner", x, exact, keepdim=True).abs().sqrt()  # one for each point of a batch
        defects += [min(gap(metric + pairings(dot, [eta * found], ws), wanted) for eta in (0.0, lengths))]
    note = "the direction of a step is neither the metric's gradient nor the damped one"
    return Measure(max(defects), note * (max(defects) > probe.tolerance))


def kernel(probe: Probe, x: Tensor) -> Measure:
    """The kernel that a step would run, against the formulas, in both memory layouts of a matrix."""
    probe, x = as_stepped(probe, x)
    layouts = (x.contiguous(), x.mT.contiguous().mT) if x.dim() > 1 else (x,)
    found = [
        one for at in layouts for projects in (False, True) for one in _kernel_errors(probe, at, projects)
    ]
    if not found:
        raise SkipError("there is none here: a step runs the formulas")
    return worst(found)


def _kernel_errors(probe: Probe, x: Tensor, projects: bool) -> Iterator[Measure]:
    def steps(at: Tensor) -> tuple[Step, Step]:
        fast = step_at(
            probe.manifold, at.clone(), projects=projects, state=lambda _, like: torch.zeros_like(like)
        )
        return fast, step_by_formulas(probe.manifold, at.clone(), projects=projects)

    def laid_like_x(u: Tensor) -> Tensor:
        return torch.empty_like(x).copy_(u)

    def measure(defect: float, what: str) -> Measure:
        allowed = max(probe.tolerance, fast.tolerance)
        return Measure(
            defect, type(fast).__name__ + f": {what} from the formulas'" * (defect > allowed), allowed
        )

    fast, plain = steps(x)
    if type(fast) is type(plain):
        return
    euclidean = laid_like_x((probe.tangent(x) + noise_like(x) / 2) * (size(x) or 1.0))
    given = euclidean.clone()
    ends = [one.project_(one.gradient(given, 0.5, projected=projects).clone()) for one in (fast, plain)]
    if not torch.equal(given, euclidean):
        raise FaultError("a step writes into a parameter's `.grad`")
    yield measure(gap(*ends), "its gradient differs")
    u, v = probe.step(x), probe.tangent(x)
    # Errors are divided by the geometric mean of the point's size and the step's. The point's alone would
    # hide a wrong step of a large matrix, and the step's alone would show mere rounding.
    for length in (-1.0, -0.01, x.real.new_tensor(-0.8)):
        both, vectors = steps(x), [laid_like_x(v), laid_like_x(v)]
        for one, vector in zip(both, vectors, strict=True):
            one.retract_(laid_like_x(u), length, vector)
        y, step = both[1].x, size(length * u)
        scale = step if fast.tolerance else math.sqrt(max(size(x), size(u)) * size(u))
        yield measure(size(checked("retr", both[0].x, x) - y) / scale, "its retraction differs")
        yield measure(gap(*(probe.call("proju", y, one) for one in vectors)), "its transport differs")
        if (off := probe.off_manifold(both[0].x)).residual > probe.tolerance:
            raise FaultError(f"{type(fast).__name__} leaves the manifold by {off.residual:.1e}")


def second_moment(probe: Probe, x: Tensor) -> Measure:
    probe, x = as_stepped(probe, x)
    return _second_moment("second_moment", lambda u: probe.attempt("second_moment", x, u), probe.tangent(x))


def component_inner(probe: Probe, x: Tensor) -> Measure:
    return _second_moment(
        "component_inner", lambda u: probe.attempt("component_inner", x, u), probe.tangent(x)
    )


def _second_moment(method: str, square: Callable[[Tensor], Tensor], u: Tensor) -> Measure:
    """Check that a second moment is quadratic, and positive where u is not zero: Adam divides by its root."""
    once, scaled = (checked(method, square(factor * u).expand_as(u), u.real) for factor in (1, -3))
    if (once < 0).any() or (once[u.abs() > 1e-3 * u.abs().max()] == 0).any():
        return Measure(math.inf, f"`{method}` gives {float(once.min()):.1e} for a unit vector")
    return Measure(gap(9 * once, scaled))
