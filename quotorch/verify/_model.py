"""`check_model`: how far each constrained weight is from its manifold."""

from functools import partial

import torch
from torch import Tensor

from quotorch._parameters import manifold_of
from quotorch._precision import in_precision, widest, working_dtype
from quotorch._sharding import whole
from quotorch.verify._check import Check, FaultError, Measure, SkipError, run_check, tolerance_for
from quotorch.verify._probe import Probe, gap, name_of
from quotorch.verify._report import Report
from quotorch.verify._state import seeded


def check_model(model: torch.nn.Module, *, tolerance: float | None = None) -> Report:
    """List each constrained weight with its relative distance ‖w − projx(w)‖ / ‖w‖ from its manifold.

    A model with no constrained weight does not pass. Under FSDP2, call this on every rank.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: give a torch.nn.Module")
    rows = []
    for name, weight in model.named_parameters():
        if (manifold := manifold_of(weight)) is not None:
            probe = Probe(manifold, tolerance_for(weight.dtype, tolerance))
            rows.append(run_check(name, partial(_distance, probe, weight, tolerance), probe.tolerance))
    nothing = Check("constrained weights", "skipped", note="no parameter has a manifold")
    return Report(f"{type(model).__name__}: distance from the manifolds", tuple(rows or [nothing]))


@torch.no_grad()
def _distance(probe: Probe, weight: Tensor, tolerance: float | None) -> Measure:
    if weight.is_meta:
        raise SkipError("the weight is on the meta device")
    x = whole(weight).detach().as_subclass(Tensor).to(working_dtype(weight.dtype))
    if not x.isfinite().all():
        raise FaultError("the weight holds NaN or infinity")
    wide = widest(x) if probe.manifold.dtype is None else x  # the manifold's own tensors fix the dtype
    # A weight that was widened keeps float32's rounding.
    widened = x.dtype.to_real() == torch.float64 and x.equal(in_precision(x, torch.float32).to(x.dtype))
    limit = tolerance_for(torch.float32 if widened else weight.dtype, tolerance)
    with seeded(0, x.device):
        distance = gap(probe.call("projx", wide), wide)
        # A mean over the matrix can hide one bad row, and an open manifold is at distance 0 from anything.
        ok, reason = probe.attempt("check_point_on_manifold", x, explain=True, atol=limit, rtol=limit)
    if not ok and distance <= limit:
        raise FaultError(str(reason))
    return Measure(distance, f"{name_of(probe.manifold)}, {tuple(x.shape)}", limit)
