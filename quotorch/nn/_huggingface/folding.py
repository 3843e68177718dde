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
from quotorch.nn._rotation import is_rotated
from quotorch.nn._stock_parts import is_foldable, stock_parts


@torch.no_grad()
def fold(layer: nn.Module, state: dict[str, Tensor], prefix: str, *, keep: bool) -> None:
    """Give the state a stock layer's weight and bias. With `keep`, the parts stay, for an exact resume."""
    extra = "rotation" if is_rotated(layer) else "scale"
    parts = {name: state[prefix + name] for name in ("weight", "bias", extra) if prefix + name in state}
    if "weight" not in parts or extra not in parts:
        return
    stock = stock_parts(layer, parts)
    del state[prefix + extra]
    state.update({prefix + name: value for name, value in stock.items()})
    if keep:
        state.update({prefix + name + UNFOLDED: parts[name] for name in (*stock, extra)})


def fold_for_adapter(layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """PEFT wants a key for each of a layer's parameters, so a scale or rotation that does nothing stays."""
    extra = "rotation" if is_rotated(layer) else "scale"
    if (part := state.get(prefix + extra)) is not None and prefix + extra + UNFOLDED not in state:
        fold(layer, state, prefix, keep=True)
        state[prefix + extra] = _identity_like(part) if is_rotated(layer) else torch.ones_like(part)


def route_unfolded(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Hand an adapter's unfolded parts to the layer that it trains, or drop them if that is a stock layer."""
    for key in [one for one in state if one.endswith(UNFOLDED)]:
        path, _, leaf = key.rpartition(".")
        copy_path = next(
            (one.rpartition(".")[0] for one in state if one.startswith(f"{path}.modules_to_save.")), None
        )
        if copy_path is not None:
            value = state.pop(key)
            state.pop(key.removesuffix(UNFOLDED), None)
            if is_foldable(model.get_submodule(copy_path)):
                state[f"{copy_path}.{leaf}"] = value


def _identity_like(rotation: Tensor) -> Tensor:
    return torch.eye(rotation.shape[-1], dtype=rotation.dtype, device=rotation.device).repeat(
        len(rotation), 1, 1
    )


def load_state_dict(
    original: Any, model: Any, /, state_dict: Any, strict: bool = True, *more: Any, **options: Any
) -> Any:
    """A sentence-transformers model's own `load_state_dict`, which also takes scales that are folded in.

    Its trainer resumes from the state of a stock model. Orthonormal rows have length one, so the lengths of
    the folded rows are the scale, up to signs that change no output.
    """
    state = copy.copy(state_dict)
    for one in weights_of(model) if strict else ():
        rotation = state.get(one.name) if one.leaf == "rotation" and is_rotated(one.owner) else None
        if rotation is not None and rotation.equal(_identity_like(rotation)):
            del state[one.name]  # loading has folded it into the weight, where the layer finds it again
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
