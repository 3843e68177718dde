"""Starts constrained weights on their manifolds when Transformers initializes a model.

Transformers fills the weight of any linear layer with noise, and knows nothing of a `scale`. Pickled models
name `initialize_weights`, so keep it here.
"""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from quotorch._parameters import manifold_of
from quotorch._sharding import whole, write_
from quotorch.manifolds._weights import WeightManifold
from quotorch.nn._layer import ManifoldLayer, scale_of
from quotorch.nn._matching import Match, weights_of
from quotorch.nn._moving import plan_move, why_off
from quotorch.nn._ownership import warn_if_loaded_off
from quotorch.nn._rotation import is_rotated
from quotorch.nn._saving import recorded

BUILT_EMPTY = "_quotorch_built_empty"  # marks a model that was built on the meta device, to be loaded


@torch.no_grad()
def initialize_weights(model: Any, *more: Any, **options: Any) -> Any:
    """A Transformers model's own `initialize_weights`, after which every constraint holds."""
    if "transformers.initialization" not in sys.modules:  # it came with Transformers 5
        return type(model).initialize_weights(model, *more, **options)
    loading = BUILT_EMPTY in vars(model)
    for module in model.modules():
        vars(module).pop(BUILT_EMPTY, None)
    every = [one for one in weights_of(model) if isinstance(manifold_of(one.weight), WeightManifold)]
    present = list({id(one.weight): one for one in every if not one.weight.is_meta}.values())
    for one in present if loading else ():
        _fill_empty_manifold(model, one)
    missing = [one for one in present if loading and _clear_if_missing(one.weight)]
    kept = {one.weight: one.weight.clone() for one in present if not loading and _has_own_start(one)}
    layers = [one.owner for one in present if loading and isinstance(one.owner, ManifoldLayer)]
    for bias in (layer.bias for layer in layers if layer.bias is not None):
        if _clear_if_missing(bias):  # the model's own initializer may pass the layer over
            bias.zero_()
    result = type(model).initialize_weights(model, *more, **options)
    for one in present:
        if one.weight in kept:
            one.weight.copy_(kept[one.weight])
        elif not loading or one in missing:
            _start(one)
        else:
            warn_if_loaded_off(one.name, one.weight, one.layout)
        if loading and (scale := scale_of(one.owner)) is not None and _clear_if_missing(scale):
            scale.fill_(1)
        if loading and is_rotated(one.owner):
            one.owner.get_parameter("weight").requires_grad_(False)  # loading thaws every weight
    return result


def _fill_empty_manifold(model: Any, one: Match) -> None:
    """A manifold's own tensors, such as a curvature, are built empty too, and only the record has them."""
    base = one.layout.base
    empty = {name: tensor for name, tensor in base.state_dict().items() if tensor.is_meta}
    if not empty:
        return
    entry = next((entry for other, entry in recorded(model) if other.weight is one.weight), {})
    saved = entry.get("manifold", {})
    if saved.get("class") != type(base).__name__ or not empty.keys() <= saved.get("tensors", {}).keys():
        raise ValueError(
            f"the manifold of {one.name} has tensors of its own, which `from_pretrained` builds empty and "
            'this checkpoint lacks: create the manifold under `with torch.device("cpu"):`'
        )
    values = {
        name: torch.tensor(saved["tensors"][name], dtype=tensor.dtype, device="cpu")
        for name, tensor in empty.items()
    }
    base.load_state_dict(values, strict=False, assign=True)
    one.layout.place = None
    one.layout.follow(one.weight)


def _clear_if_missing(parameter: Tensor) -> bool:
    """Whether the checkpoint lacked this parameter: Transformers' initializers leave a loaded one alone."""
    sys.modules["transformers.initialization"].constant_(parameter, math.nan)
    return bool(whole(parameter.detach()).isnan().all())


def _has_own_start(one: Match) -> bool:
    return isinstance(one.owner, ManifoldLayer) or (one.leaf == "rotation" and is_rotated(one.owner))


def _start(one: Match) -> None:
    weight = one.weight
    layout = one.layout
    if one.leaf == "rotation" and is_rotated(one.owner):
        write_(weight, torch.eye(weight.shape[-1]).to(weight.device, weight.dtype).expand(weight.shape))
    elif _has_own_start(one) or whole(weight.detach()).isnan().any():
        write_(weight, layout.random(weight.shape, dtype=weight.dtype, device=weight.device).detach())
    elif why_off(weight, layout):
        plan_move(weight, layout).make()
        layout.moved = None  # that was noise, and no weight to report on
