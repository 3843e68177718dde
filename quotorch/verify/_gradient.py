"""`check_gradient`: f(Retr(tu)) = f(x) + t·g(grad f, u) + O(t²)."""

import math
from functools import partial

import geoopt
import torch
from torch import Tensor
from torch.nn import Module

from quotorch.verify._check import FaultError, Measure, SkipError, run_check, slope_measure, tolerance_for
from quotorch.verify._objective import Loss, Objective, objectives
from quotorch.verify._probe import Probe, size
from quotorch.verify._report import Report
from quotorch.verify._slope import rounding_noise, taylor_curve
from quotorch.verify._state import seeded


@torch.inference_mode(False)
def check_gradient(
    subject: Module | Tensor,
    loss: Loss,
    *,
    weight: Module | str | None = None,
    manifold: geoopt.Manifold | None = None,
    seed: int = 0,
) -> Report:
    """Check by a Taylor slope that the Riemannian gradient predicts how ``loss(subject)`` changes.

    Args:
        subject: a model, or a tensor.
        weight: a layer of the model, or its name, or a parameter's name. By default each
            constrained weight is checked, or each trainable parameter if none is constrained.
        manifold: by default the weight's own, or else Euclidean space.
    """
    if manifold is not None and not isinstance(manifold, geoopt.Manifold):
        raise TypeError(f"manifold is {manifold!r}: give an instance of geoopt.Manifold")
    rows = []
    for objective in objectives(subject, loss, weight, seed, _default_weights):
        x = objective.x
        probe = Probe(manifold or objective.manifold or geoopt.Euclidean(), tolerance_for(x.dtype, None))
        # Outside the check, so that an error in the user's own call keeps its traceback.
        measure = partial(_taylor_test, probe, objective, objective.value(x), objective.gradient())
        with seeded(seed + 1, x.device), torch.no_grad():  # directions unlike the loss's own draws
            rows.append(run_check(objective.name, measure, probe.tolerance))
    return Report(f"{type(subject).__name__}: gradient of the loss", tuple(rows))


def _default_weights(model: Module) -> list[str]:
    trainable = {name: one for name, one in model.named_parameters() if one.requires_grad}
    constrained = [name for name, one in trainable.items() if getattr(one, "manifold", None) is not None]
    return constrained or list(trainable)


def _taylor_test(probe: Probe, objective: Objective, value: float, euclidean: Tensor | None) -> Measure:
    x = objective.x
    euclidean = torch.zeros_like(x) if euclidean is None else euclidean  # a detached loss claims this
    if not math.isfinite(value) or not euclidean.isfinite().all():
        raise FaultError(f"the loss is {value:g}, and its gradient has norm {size(euclidean):g}")
    if (off := probe.off_manifold(x)).residual > probe.tolerance:
        raise FaultError(f"the point is {off.residual:.1e} off its manifold: {off.note}")
    gradient = probe.call("egrad2rgrad", x, euclidean)
    # Along the gradient a wrong factor shows best; a random direction shows a missing part.
    steps = [probe.step(x)]
    if size(gradient) > probe.tolerance * size(euclidean):
        steps.append(probe.step(x, probe.call("proju", x, gradient)))
    rates = [probe.inner(x, gradient, u) for u in steps]

    def changes(t: float) -> Tensor:
        # Both ways, as on one side alone the terms in t² and t³ can cancel.
        values = [[objective.value(probe.call("retr", x, s * u)) for u in steps] for s in (t, -t)]
        return torch.tensor(values, dtype=torch.float64, device="cpu") - value

    def error(t: float) -> float:
        predicted = torch.tensor(
            [[t * rate for rate in rates], [-t * rate for rate in rates]], device="cpu", dtype=torch.float64
        )
        return size(changes(t) - predicted)

    eps = torch.finfo(x.dtype).eps
    noise = max(rounding_noise(error, eps * (size(x) or 1.0) / size(steps[0])), eps * abs(value))
    signal = max(size(changes(1.0)), *map(abs, rates))
    if signal <= 1000 * noise:
        raise SkipError("the loss hardly depends on this weight, beside its noise: try float64")
    slack = 10 * probe.tolerance * max(map(abs, rates))
    return slope_measure(taylor_curve(error, expected=2, noise=noise, slack=slack))
