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
    missing = [one for one in present if loading and _clear_if_missing(one.weight)]
    kept = {one.weight: one.weight.clone() for one in present if not loading and _has_own_start(one)}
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
