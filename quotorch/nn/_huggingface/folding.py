"""The state of a layer with a scale or a rotation, as that of a stock layer, and the way back."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from quotorch._torch.precision import working_dtype
from quotorch.nn._layer import scale_of
from quotorch.nn._matching import weights_of
from quotorch.nn._nearest_point import why_off
from quotorch.nn._owned_parameters import UNFOLDED
from quotorch.nn._rotation import is_rotated, rotated_parts


def is_foldable(layer: nn.Module) -> bool:
    return is_rotated(layer) or scale_of(layer) is not None


@torch.no_grad()
def fold(layer: nn.Module, state: dict[str, Tensor], prefix: str, *, keep: bool) -> None:
    """Give the state a stock layer's weight and bias. With `keep`, the parts stay, for an exact resume."""
    extra = "rotation" if is_rotated(layer) else "scale"
    parts = {name: state[prefix + name] for name in ("weight", "bias", extra) if prefix + name in state}
    if "weight" not in parts or extra not in parts:
        return
    if extra == "rotation":
        stock = rotated_parts(layer, parts)
    else:
        stock = {"weight": (parts["scale"][:, None] * parts["weight"].flatten(1)).view_as(parts["weight"])}
    del state[prefix + extra]
    state.update({prefix + name: value for name, value in stock.items()})
    if keep:
        state.update({prefix + name + UNFOLDED: parts[name] for name in (*stock, extra)})


def load_state_dict(
    original: Any, model: Any, /, state_dict: Any, strict: bool = True, *more: Any, **options: Any
) -> Any:
    """A sentence-transformers model's own `load_state_dict`, which also takes scales that are folded in.

    Its trainer resumes from the state of a stock model. Orthonormal rows have length one, so the lengths of
    the folded rows are the scale, up to signs that change no output.
    """
    state = copy.copy(state_dict)
    for one in weights_of(model) if strict else ():
        scale_key = one.name.removesuffix("weight") + "scale"
        if one.leaf == "weight" and scale_of(one.owner) is not None and scale_key not in state:
            folded = state.get(one.name)
            if folded is not None and folded.shape == one.weight.shape:
                rows = folded.flatten(1).to(working_dtype(folded.dtype))
                lengths = rows.norm(dim=1)
                weight = (rows / lengths[:, None]).view_as(folded).to(folded.dtype)
                if why_off(weight, one.layout) is None:
                    state[one.name], state[scale_key] = weight, lengths.to(folded.dtype)
    return original(model, state, strict, *more, **options)
