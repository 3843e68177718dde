"""`check_model`: how far each constrained weight is from its manifold."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.parameters import manifold_of
from quotorch._geometry.weights import WeightManifold
from quotorch._torch.precision import in_precision, widest, working_dtype
from quotorch._torch.sharding import whole
from quotorch.verify._check import Check, FaultError, Measure, SkipError, run_check, tolerance_for
from quotorch.verify._probe import Probe, gap, name_of
from quotorch.verify._report import Report
from quotorch.verify._state import seeded

_ABSURD = 1e12


def check_model(model: torch.nn.Module, *, tolerance: float | None = None) -> Report:
    """Check that each constrained weight of a model is still on its manifold.

    Printed, the report lists each constrained weight with its manifold, its blocks, its drift, and how far
    `constrain` moved it. A layer's `scale` gets a failed row if it holds what uninitialized memory does. A
    model with no constrained weight does not pass. Under FSDP2, call this on every rank.

    Args:
        model: Any module.
        tolerance: The largest distance that passes. The default is 1e-4 in float32, 1e-9 in float64, and
            twice the dtype's ε for a 16-bit weight. A float32 weight that was converted by `.double()` keeps
            float32's. The manifold's own test must accept the weight too, at this tolerance.

    Returns:
        A report with each weight's relative distance ‖w − projx(w)‖ / ‖w‖ from its manifold.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: give a torch.nn.Module")
    rows = []
    for name, weight in model.named_parameters():
        if (manifold := manifold_of(weight)) is not None:
            probe = Probe(manifold, tolerance_for(weight.dtype, tolerance))
            rows.append(run_check(name, partial(_distance, probe, weight, tolerance), probe.tolerance))
    for path, layer in model.named_modules():
        own = dict(layer.named_parameters(recurse=False))
        if (
            "scale" in own
            and isinstance(manifold_of(own.get("weight")), WeightManifold)
            and (fault := _fault(own["scale"]))
        ):
            note = f"the scale {fault}, as if it was never initialized: call the layer's `reset_parameters`"
            rows.append(Check(f"{path}.scale".lstrip("."), "failed", note=note))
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
    # A float64 weight that was converted from float32 still has float32's rounding errors.
    widened = x.dtype.to_real() == torch.float64 and x.equal(in_precision(x, torch.float32).to(x.dtype))
    limit = tolerance_for(torch.float32 if widened else weight.dtype, tolerance)
    with seeded(0, x.device):
        distance = gap(probe.call("projx", wide), wide)
        # Ask the manifold's own test too. The distance can hide one bad row among many, and it is zero for
        # any matrix on an open manifold such as the quotient.
        ok, reason = probe.attempt("check_point_on_manifold", x, explain=True, atol=limit, rtol=limit)
    if not ok and distance <= limit:
        raise FaultError(str(reason))
    return Measure(distance, _described(probe.manifold, x), limit)


def _described(manifold: Any, weight: Tensor) -> str:
    note = f"{name_of(manifold)}, {tuple(weight.shape)}"
    if isinstance(manifold, WeightManifold) and (matrices := manifold.to_matrix(weight)).dim() > 2:
        note += f", {len(matrices)} blocks"
    moved = getattr(manifold, "moved", None)
    return note + (f", moved {moved:.1%} at the start" if moved else "")


def _fault(scale: Tensor) -> str | None:
    """Fresh memory holds zeros, and used memory mostly numbers of sizes that no training reaches."""
    if scale.is_meta:
        return None
    sizes = whole(scale.detach()).abs().float()
    if not sizes.isfinite().all():
        return "holds NaN or infinity"
    if not sizes.any():
        return "is all zeros"
    absurd = sizes[(sizes > _ABSURD) | ((sizes > 0) & (sizes < _ABSURD**-2))]
    return f"holds {float(absurd[0]):.1e}" if len(absurd) else None
