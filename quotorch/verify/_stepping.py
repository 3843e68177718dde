"""Checks of what the optimizers call: a manifold's `stepper`, or else its `component_inner`.

They use a stepper just as the optimizers do, so it may leave a vector unprojected until `project_`.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from quotorch._protocols import Stepper, has_free_gradient, has_stepper, layout_and_base
from quotorch.verify._check import FaultError, Measure, SkipError, worst
from quotorch.verify._group import Layout
from quotorch.verify._probe import MissingError, Probe, checked, dot, gap, noise_like, pairings, size

_DECAY = 0.5


def as_stepped(probe: Probe, x: Tensor) -> Iterator[tuple[Probe, Tensor]]:
    """The manifold and the point as an optimizer sees them, in each memory layout of a matrix."""
    layout, manifold = layout_and_base(probe.manifold)
    if layout is not None:
        x = layout.to_matrix(x)
    if not has_stepper(manifold):
        raise SkipError("no `stepper`: the optimizers call the methods above")
    probe = Probe(manifold, probe.tolerance)
    yield probe, x.contiguous()
    if x.dim() >= 2:
        yield probe, x.mT.contiguous().mT


def _laid_like(x: Tensor, u: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(u)


def _projected(stepper: Stepper, x: Tensor, u: Tensor) -> Tensor:
    u = _laid_like(x, u)
    result = checked("project_", stepper.project_(u), x)
    if not torch.equal(result, u):
        raise FaultError("`project_` does not work in place")
    return result


def _noted(probe: Probe, residual: float, note: str) -> Measure:
    return Measure(residual, note if residual > probe.tolerance else "")


def stepper_gradient(probe: Probe, x: Tensor) -> Measure:
    return worst(one for view in as_stepped(probe, x) for one in _gradients(*view))


def _gradients(probe: Probe, x: Tensor) -> Iterator[Measure]:
    euclidean = (probe.tangent(x) + noise_like(x) / 2) * (size(x) or 1.0)
    for method in ("egrad2rgrad", "proju"):
        for decay in (0.0, _DECAY):
            stepper, given = probe.attempt("stepper", x), _laid_like(x, euclidean)
            raw = checked("gradient", stepper.gradient(given, decay=decay, projected=method == "proju"), x)
            if not torch.equal(given, euclidean):
                raise FaultError("`gradient` writes into its argument, which is a parameter's `.grad`")
            found, plain = _projected(stepper, x, raw), probe.call(method, x, euclidean)
            # A stepper may apply the metric to the decay term, or only project it.
            defect = min(gap(found, plain + decay * probe.call(way, x, x)) for way in {method, "proju"})
            note = f"`project_` of `gradient`{' with decay' if decay else ''} differs from `{method}`"
            yield _noted(probe, defect, note)


def stepper_free_gradient(probe: Probe, x: Tensor) -> Measure:
    return worst(one for view in as_stepped(probe, x) for one in _free_gradients(*view))


def _free_gradients(probe: Probe, x: Tensor) -> Iterator[Measure]:
    """The free gradient v must solve g(v, w) + η⟨v, w⟩ = ⟨∇, w⟩ for every ambient w.

    The damping η is either zero, or the length of the exact gradient.
    """
    if not has_free_gradient(probe.attempt("stepper", x)):
        raise SkipError("no `free_gradient`: the optimizers project their steps")
    noise = noise_like(x) * (size(x) or 1.0)
    for scale in (1.0, 1e-3):
        # An invariant loss has no gradient along the orbit.
        euclidean = scale * (noise - Layout(None).along_orbit(x, noise))
        given = _laid_like(x, euclidean)
        plain, decayed = (
            checked("free_gradient", probe.attempt("stepper", x).free_gradient(given, decay=decay), x).clone()
            for decay in (0.0, _DECAY * scale)
        )
        if not torch.equal(given, euclidean):
            raise FaultError("`free_gradient` writes into its argument, which is a parameter's `.grad`")
        exact = probe.call("egrad2rgrad", x, euclidean)
        ws = [w / (size(w) or 1.0) for w in (plain, euclidean, exact, *(noise_like(x) for _ in range(3)))]
        metric, wanted = pairings(probe.metric(x), [plain], ws), pairings(dot, [euclidean], ws)
        lengths = probe.attempt("inner", x, exact, keepdim=True).abs().sqrt()  # one for each point of a batch
        defect = min(gap(metric + pairings(dot, [eta * plain], ws), wanted) for eta in (0.0, lengths))
        yield _noted(probe, defect, "`free_gradient` is neither the metric's gradient nor the damped one")
        defect = gap(decayed, plain + _DECAY * scale * x)
        yield _noted(probe, defect, "`free_gradient` does not add decay·x")


def stepper_move(probe: Probe, x: Tensor) -> Measure:
    return worst(one for view in as_stepped(probe, x) for one in _moves(*view))


def _moves(probe: Probe, x: Tensor) -> Iterator[Measure]:
    u, v = probe.step(x), probe.tangent(x)
    # Divide errors by the geometric mean of the point's size and the step's. The point's alone would hide a
    # wrong step of a large matrix, and the step's alone would show mere rounding.
    scale = math.sqrt(max(size(x), size(u)) * size(u))
    # Try the length as a number and as a tensor. Momentum is both the direction and a carried vector.
    for length, carries in ((-1.0, False), (-0.05, True), (x.real.new_tensor(-0.8), True)):
        y, direction, step = x.clone(), _laid_like(x, u), length * u
        carried = [direction, _laid_like(x, v)] if carries else []
        probe.manifold.stepper(y).move_(direction, length, *carried)
        defect = size(checked("move_", y, x) - probe.call("retr", x, step)) / scale
        yield _noted(probe, defect, "`move_` differs from `retr`")
        yield _noted(probe, probe.off_manifold(y).residual, "`move_` leaves the manifold")
        for before, after in zip((u, v), carried, strict=False):
            with contextlib.suppress(MissingError):
                expected = checked("retr_transp", probe.attempt("retr_transp", x, step, before)[1], x)
                defect = gap(_projected(probe.attempt("stepper", y), x, after), expected)
                yield _noted(probe, defect, "`project_` of a carried vector differs from `retr_transp`")


def stepper_mean_square(probe: Probe, x: Tensor) -> Measure:
    return worst(
        _second_moment("mean_square", base.attempt("stepper", at).mean_square, base.tangent(at))
        for base, at in as_stepped(probe, x)
    )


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
