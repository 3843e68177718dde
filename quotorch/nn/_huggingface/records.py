"""A model's constraints as JSON, and the way back.

A record is `{"format": 1, "weights": {name: entry}}`. An entry has either `rotated`, the number of blocks of
a rotation, or the `manifold`, the weight's `shape` and `arrangement`, and a layer's `scale` if it has one.
An adapter's entry may only say `in_base`: the model must have that constraint before the adapter is loaded.
Its `outputs`, if it has them, tell whether a base that lacks the constraint computes the same.
A record names a class only among quotorch's and geoopt's manifolds, so reading one runs nobody's code.
"""

import enum
import inspect
import math
import warnings
from collections.abc import Container, Mapping
from typing import Any

import geoopt
import torch
from torch import Tensor, nn

from quotorch import manifolds
from quotorch._geometry.padded import Padded
from quotorch._geometry.parameters import manifold_of
from quotorch._geometry.weights import WeightManifold
from quotorch._torch.internals import parameter_dict
from quotorch._torch.precision import working_dtype
from quotorch._torch.sharding import is_sharded, whole, write_
from quotorch.nn._conv import StiefelConv2d
from quotorch.nn._layer import ManifoldLayer, scale_of
from quotorch.nn._linear import StiefelLinear
from quotorch.nn._matching import Match, without_wrappers
from quotorch.nn._nearest_point import plan_move, why_off
from quotorch.nn._owned_parameters import own_everywhere
from quotorch.nn._rotation import add_rotation, check_rotatable, is_rotated
from quotorch.nn._stock_parts import stock_parts

Json = dict[str, Any]
State = Mapping[str, Tensor] | None

FORMAT = 1
KEY = "quotorch"  # of a record, in a config
IN_BASE = "in_base"
_ROUNDING = 0.01  # the relative error of `outputs` for a base that is loaded in bfloat16
_LIBRARIES = {"quotorch": manifolds, "geoopt": geoopt.manifolds}
_SCALED = {nn.Linear: StiefelLinear, nn.Conv2d: StiefelConv2d}


def entry_of(match: Match, *, folded: bool = False, state: State = None) -> Json | None:
    """What a record says of a weight, or None for a plain one. `folded` tells how its scale is saved.

    The scale is read from the model's `state` if that has it: one rank alone cannot gather a sharded one.
    """
    layer, layout = match.owner, manifold_of(match.weight)
    if is_rotated(layer):
        return {"rotated": len(layer.get_parameter("rotation"))} if match.leaf == "weight" else None
    if not isinstance(layout, WeightManifold):
        return None
    entry: Json = {
        "manifold": _manifold_as_json(layout.base),
        "shape": list(layout.shape),
        "arrangement": layout.arrangement(),
    }
    if match.leaf == "weight" and (scale := scale_of(layer)) is not None:
        saved = (state or {}).get(match.name.removesuffix("weight") + "scale", scale)
        entry |= {"scale": whole(saved.detach()).tolist(), "folded": folded}
    return entry


def record_of(weights: list[Match], *, folded: Container[int] = (), state: State = None) -> Json | None:
    """`folded` has the ids of the layers whose scale is saved within their weight."""
    entries = {
        without_wrappers(one.name): entry
        for one in weights
        if (entry := entry_of(one, folded=id(one.owner) in folded, state=state))
    }
    return {"format": FORMAT, "weights": entries} if entries else None


def entries_in(record: Any) -> dict[str, Json]:
    if not isinstance(record, dict) or not isinstance(record.get("weights"), dict):
        raise ValueError(
            "the record of constraints in the model's config is damaged: use `constrain` instead"
        )
    if record.get("format") != FORMAT:
        raise ValueError("the model's constraints were saved by a newer quotorch: upgrade it")
    return record["weights"]


def apply_entries(model: nn.Module, wanted: list[tuple[Match, Json]]) -> None:
    """Give weights their recorded constraints. One warning names those that cannot have theirs."""
    layouts: dict[Tensor, WeightManifold] = {}
    faults = {}
    relied_on = []
    for match, entry in wanted:
        try:
            if IN_BASE in entry:
                relied_on.append((match, entry.get("outputs")))
            elif "rotated" in entry:
                if not is_rotated(match.owner):
                    _restore_rotation(match, entry["rotated"], match.label(model))
            elif match.weight not in layouts and not _is_as_saved(match, entry):
                layouts[match.weight] = _restored(match, entry, match.label(model))
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            faults[match.name] = f"its record is damaged ({error!r})"
        except (ValueError, RuntimeError) as error:
            faults[match.name] = str(error)
    own_everywhere(model, layouts)
    lacking = [(one, saved) for one, saved in relied_on if one.name not in faults and entry_of(one) is None]
    for one, saved in lacking:
        message = (
            f"the adapter was trained with a constraint on {one.name}{_others(len(lacking))}, which this "
            "base lacks: load the base that was saved with it, or constrain or rotate this one as before, "
            "and then load the adapter"
        )
        if saved is None or (present := outputs_of(one)) is None:
            warnings.warn(message, stacklevel=3)
            break
        if len(present) != len(saved) or math.dist(present, saved) > _ROUNDING * math.hypot(*saved):
            raise ValueError(message)
    if faults:
        name, reason = next(iter(faults.items()))
        warnings.warn(
            f"the constraint of {name}{_others(len(faults))} was not restored: {reason}. "
            "`quotorch.nn.constrain` constrains a weight anew",
            stacklevel=3,
        )


@torch.no_grad()
def outputs_of(match: Match) -> list[float] | None:
    """A few outputs of the weight's whole map for one fixed input. None if its values are not at hand."""
    parts = {name: one for name, one in parameter_dict(match.owner).items() if one is not None}
    if any(one.is_meta or is_sharded(one) or not one.is_floating_point() for one in parts.values()):
        return None
    parts = {name: one.float() for name, one in parts.items()}
    weight = stock_parts(match.owner, parts)["weight"] if match.leaf == "weight" else parts[match.leaf]
    rows = weight.reshape(len(weight), -1)[:: max(1, len(weight) // 16)]
    return (rows * torch.arange(rows.shape[1], device=rows.device).cos()).sum(1).tolist()


def _others(count: int) -> str:
    return f" and {count - 1} more" if count > 1 else ""


def _is_as_saved(match: Match, entry: Json) -> bool:
    """Whether the model's own class has built the layer with the constraint that it was saved with."""
    present = entry_of(match)
    if present is None or "rotated" in present:
        return False
    if entry.get("folded") and why_off(match.weight, match.layout) is not None:
        return False  # it has loaded a weight with the scale in it, which was meant for a stock layer
    return all(present[key] == entry[key] for key in ("manifold", "arrangement"))


def _restore_rotation(match: Match, blocks: int, label: str) -> None:
    if match.weight.is_meta:
        raise ValueError("it is offloaded, so it cannot take its rotation: load it without a `device_map`")
    check_rotatable(match, blocks, label)
    trains = match.weight.requires_grad  # PEFT has frozen the base under an adapter
    add_rotation(match, blocks, label)
    match.owner.get_parameter("rotation").requires_grad_(trains)


@torch.no_grad()
def _restored(match: Match, entry: Json, label: str) -> WeightManifold:
    """The weight's manifold. The weight and its layer's scale are put back as they were saved."""
    weight, layer = match.weight, match.owner
    if list(weight.shape) != entry["shape"]:
        raise ValueError(f"it was saved with the shape {tuple(entry['shape'])}")
    base = _manifold_from_json(entry["manifold"]).to(working_dtype(weight.dtype))
    layout = WeightManifold(base, weight.shape, label=label, **entry["arrangement"])
    # Accelerate gives a layer that it moves a `forward` of its own, which would ignore a new class.
    if "scale" in entry and not isinstance(layer, ManifoldLayer) and "forward" in vars(layer):
        raise ValueError("it is dispatched, so it cannot take its scale: load it without a `device_map`")
    if weight.is_meta:  # offloaded, so there is nothing to check
        return layout
    layout.follow(weight)
    point, scale = whole(weight.detach()), None
    stored = _narrowest(point)
    if "scale" in entry:
        if not (type(layer) in _SCALED or isinstance(layer, ManifoldLayer)):
            raise ValueError(f"it was saved with a scale, which a {type(layer).__name__} cannot take")
        scale = torch.tensor(entry["scale"], dtype=working_dtype(point.dtype), device=point.device)
        if entry["folded"]:
            point = (point.flatten(1) / scale[:, None]).view_as(point).to(point.dtype)
    if why_off(point, layout) is not None:
        # A 16-bit checkpoint that is loaded in a wider dtype is off only by its rounding.
        if (reason := why_off(point.to(stored), layout)) is not None:
            raise ValueError(f"it is not on {layout} any more ({reason})")
        point = point.clone()
        plan_move(point, layout).make()
    if not torch.equal(point, whole(weight.detach())):
        write_(weight, point)
    if scale is not None:
        layer.__class__ = _SCALED.get(type(layer), type(layer))
        if scale_of(layer) is None:
            layer.scale = nn.Parameter(scale.to(weight.dtype), weight.requires_grad)
        write_(layer.get_parameter("scale"), scale)
    return layout


def _narrowest(point: Tensor) -> torch.dtype:
    """The narrowest dtype that holds these numbers exactly, which is the one that they were saved in."""
    narrow = () if point.is_complex() else (torch.bfloat16, torch.float16)
    return next((dtype for dtype in narrow if point.to(dtype).to(point.dtype).equal(point)), point.dtype)


def _manifold_as_json(manifold: geoopt.Manifold) -> Json:
    """Its class, the options that it keeps as plain attributes, and its tensors."""
    if isinstance(manifold, Padded):
        return _manifold_as_json(manifold.rows) | {"padded": True}
    kind = type(manifold)
    library = kind.__module__.partition(".")[0]
    if getattr(_LIBRARIES.get(library), kind.__name__, None) is not kind:
        return {"library": None, "class": kind.__name__}
    options = {}
    for name in inspect.signature(kind.__init__).parameters:
        value = getattr(manifold, name, None)
        value = value.value if isinstance(value, enum.Enum) else value
        if name == "learnable":
            value = any(parameter.requires_grad for parameter in manifold.parameters())
        if all(
            isinstance(one, str | int | float)
            for one in (value if isinstance(value, tuple | list) else [value])
        ):
            options[name] = value
    tensors = {name: tensor.tolist() for name, tensor in manifold.state_dict().items()}
    return {"library": library, "class": kind.__name__, "options": options, "tensors": tensors}


def _manifold_from_json(saved: Json) -> geoopt.Manifold:
    kind = getattr(_LIBRARIES.get(saved["library"]), saved["class"], None)
    unknown = ValueError(f"its manifold, {saved['class']}, cannot be built from a record")
    if not (isinstance(kind, type) and issubclass(kind, geoopt.Manifold)):
        raise unknown
    try:
        manifold = kind(**saved["options"]).double()
        state = {name: torch.tensor(values, dtype=torch.float64) for name, values in saved["tensors"].items()}
        manifold.load_state_dict(state)
    except (TypeError, ValueError, RuntimeError) as error:  # it is made of other manifolds, or of a subspace
        raise unknown from error
    return Padded(manifold) if saved.get("padded") else manifold
