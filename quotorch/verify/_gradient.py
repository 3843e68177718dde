"""`check_gradient`: f(Retr(tu)) = f(x) + t·g(grad f, u) + O(t²)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import geoopt
import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from quotorch._geometry.parameters import has_manifold
from quotorch.verify._check import (
    SLOPE_TOLERANCE,
    FaultError,
    Measure,
    SkipError,
    UndecidedError,
    run_check,
    slope_measure,
    tolerance_for,
)
from quotorch.verify._objective import Loss, Objective, objectives
from quotorch.verify._probe import Probe, size
from quotorch.verify._report import Report
from quotorch.verify._slope import rounding_noise, taylor_curve
from quotorch.verify._state import seeded

# Central differences must confirm a derivative to within this share. The share is larger along a random
# direction, where the derivative is √n times smaller than along the gradient, and so nearer to rounding.
_CONFIRMED = {"random": 0.05, "gradient": 0.01}

Remainders = Callable[[float], np.ndarray]


@torch.inference_mode(False)
def check_gradient(
    subject: Module | Tensor,
    loss: Loss,
    *,
    weight: Module | str | None = None,
    manifold: geoopt.Manifold | None = None,
    seed: int = 0,
) -> Report:
    """Check that the Riemannian gradient predicts how a loss changes.

    The error of that prediction must fall with the square of the step's length. Prefer float64: in float32,
    rounding or a kink often leaves the check undecided.

    The error is f(retr(x, tu)) − f(x) − t·g(grad f, u), along the gradient and along a random direction.
    Central differences must confirm those two derivatives, to 1 % and 5 %. They also decide where a kink or a
    jump bends the slope. Each weight costs up to about 200 forward passes.

    Args:
        subject: A model, or a tensor.
        loss: A function of the subject that returns its loss on one fixed batch.
        weight: The weight to check, as a layer of the model, a layer's name or a parameter's name. The
            default is each constrained weight or, if there is none, each trainable parameter.
        manifold: The manifold to check on. The default is the weight's own, or else Euclidean space.
        seed: The seed of the directions, and of any random draws in the loss.

    Returns:
        A report with one row for each weight.
    """
    rows = []
    for objective in check_subjects(subject, loss, weight, manifold, seed):
        x = objective.x
        probe = Probe(manifold or objective.manifold or geoopt.Euclidean(), tolerance_for(x.dtype, None))
        # Seed + 1, or directions could repeat the loss's own draws.
        with seeded(seed + 1, x.device), torch.no_grad():
            rows.append(run_check(objective.name, partial(_taylor_test, probe, objective), probe.tolerance))
    return Report(f"{type(subject).__name__}: gradient of the loss", tuple(rows))


def check_subjects(
    subject: Module | Tensor, loss: Loss, weight: Module | str | None, manifold: object, seed: int
) -> list[Objective]:
    """Check the arguments, and return an objective for each weight whose derivatives are to be checked."""
    if manifold is not None and not isinstance(manifold, geoopt.Manifold):
        raise TypeError(f"manifold is {manifold!r}: give an instance of geoopt.Manifold")
    found = objectives(subject, loss, weight, seed, _default_weights)
    for objective in found:  # outside any check, so that an error in the user's call keeps its traceback
        objective.value(objective.x)
    return found


def _default_weights(model: Module) -> list[str]:
    trainable = {name: one for name, one in model.named_parameters() if one.requires_grad}
    constrained = [name for name, one in trainable.items() if has_manifold(one)]
    return constrained or list(trainable)


def _on_manifold(probe: Probe, x: Tensor) -> Tensor:
    """Project `x` on its manifold.

    A weight made in float32 is off it by float32's rounding, also in float64.
    """
    off = probe.off_manifold(x)
    if off.residual > tolerance_for(torch.float32, None):
        raise FaultError(f"the point is {off.residual:.1e} off its manifold: {off.note}")
    return probe.call("projx", x)


def _taylor_test(probe: Probe, objective: Objective) -> Measure:
    x = _on_manifold(probe, objective.x)
    value, euclidean = objective.value(x), objective.gradient(x)
    if not math.isfinite(value) or not euclidean.isfinite().all():
        raise FaultError(f"the loss is {value:g}, and its gradient has norm {size(euclidean):g}")
    gradient = probe.call("egrad2rgrad", x, euclidean)
    # Along the gradient a wrong factor shows best; a random direction shows a missing part.
    steps = [probe.step(x)]
    if size(gradient) > probe.tolerance * size(euclidean):
        steps.append(probe.step(x, probe.call("proju", x, gradient)))
    rates = np.array([probe.inner(x, gradient, u) for u in steps])

    @cache
    def remainders(t: float) -> np.ndarray:
        return np.array([objective.value(probe.call("retr", x, t * u)) for u in steps]) - value - t * rates

    def error(t: float) -> float:
        # Step both ways, because on one side alone the terms in t² and t³ can cancel.
        return math.hypot(*remainders(t), *remainders(-t))

    eps, fastest = torch.finfo(x.dtype).eps, float(abs(rates).max())
    noise = max(rounding_noise(error, eps * (size(x) or 1.0) / size(steps[0])), eps * abs(value))
    advice = "try other data" if x.dtype.to_real() == torch.float64 else "try float64, or other data"
    if max(error(1.0), fastest) <= 1000 * noise:
        if max(error(1.0), fastest) <= 100 * eps * abs(value):
            raise SkipError("the loss hardly depends on this weight")
        raise UndecidedError(f"the loss is nearly flat, noisy, or jumps at this very point: {advice}")
    curve = taylor_curve(error, expected=2, noise=noise, slack=10 * probe.tolerance * fastest)
    found = slope_measure(curve)
    if math.isnan(found.residual):
        return found
    # The slope alone cannot decide: a jump among the fitted steps steepens it, and a kink flattens it.
    scales = np.maximum(abs(rates), fastest / math.sqrt(x.numel()))
    missed = _missed_rate(remainders, curve.steps, noise, slack=10 * probe.tolerance * scales)
    if missed:
        note = f"a derivative is off by {missed:.1e}, where the largest predicted is {fastest:.1e}"
        return found if found.residual > SLOPE_TOLERANCE else replace(found, residual=1.0, note=note)
    allowed = scales * list(_CONFIRMED.values())[: len(steps)]
    if fastest <= 1000 * noise:  # the derivative is zero here, so a share of it would allow no error at all
        allowed = np.maximum(allowed, probe.tolerance * error(1.0))
    if not _confirmed(remainders, curve.steps, noise, allowed):
        raise UndecidedError(f"a kink, a jump or rounding hides the derivative in {x.dtype}: {advice}")
    if found.residual > SLOPE_TOLERANCE:
        return replace(
            found, residual=0.0, note="a kink or a jump bends the slope; central differences agree"
        )
    return found


def _missed_rate(remainders: Remainders, steps: Sequence[float], noise: float, *, slack: np.ndarray) -> float:
    """How far a predicted derivative is off, or 0 if none is.

    A wrong gradient leaves a remainder c·t on both sides, down to the shortest steps that rise above
    rounding. A nearby kink or jump does not. The result is |c|.
    """
    ts = np.array(steps)
    quotients = np.array([[remainders(t) / t, remainders(-t) / -t] for t in steps])
    for along, least in zip(np.moveaxis(quotients, -1, 0), slack, strict=True):
        clear = np.flatnonzero(abs(along.mean(1)) > np.maximum(4 * noise / ts, least))
        if clear.size and clear[-1] >= 2:
            last = along[clear[-1] - 2 : clear[-1] + 1]
            rate = last.mean()
            shorter = abs(along - rate) <= abs(rate) / 2 + noise / ts[:, None]
            if np.ptp(last) < abs(rate) / 2 and shorter[clear[-1] :].all():
                return float(abs(rate))
    return 0.0


def _confirmed(remainders: Remainders, steps: Sequence[float], noise: float, allowed: np.ndarray) -> bool:
    """Whether central differences match each derivative, rounding included, at two steps in a row."""
    near = np.array([(abs(remainders(t) - remainders(-t)) + noise) / (2 * t) <= allowed for t in steps])
    return bool((near[1:] & near[:-1]).any(0).all())
