"""Starts constrained weights on their manifolds when Transformers initializes or resizes a model.

Transformers fills the weight of any linear layer with noise, and knows nothing of a `scale`.
"""

import math
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.parameters import manifold_of
from quotorch._geometry.weights import WeightManifold
from quotorch._torch.sharding import whole, write_
from quotorch.nn._huggingface.records import apply_entries
from quotorch.nn._huggingface.saving import recorded
from quotorch.nn._layer import ManifoldLayer, scale_of
from quotorch.nn._matching import Match, weights_of
from quotorch.nn._nearest_point import plan_move, why_off
from quotorch.nn._owned_parameters import has_constraints, warn_if_loaded_off
from quotorch.nn._rotation import is_rotated
from quotorch.nn._stock_parts import is_foldable


@torch.no_grad()
def initialize_weights(original: Any, model: Any, /, *more: Any, **options: Any) -> Any:
    """A Transformers model's own `initialize_weights`, after which every constraint holds.

    `from_pretrained` builds the weights empty, loads them, and then calls this for those that were missing.
    """
    if "transformers.initialization" not in sys.modules:  # it came with Transformers 5
        return original(model, *more, **options)
    every = [one for one in weights_of(model) if isinstance(manifold_of(one.weight), WeightManifold)]
    present = list({id(one.weight): one for one in every if not one.weight.is_meta}.values())
    loading, built = ([one for one in present if one.layout.built_empty is empty] for empty in (True, False))
    for one in loading:
        one.layout.built_empty = False
        _fill_empty_manifold(model, one)
        # The model's own initializer may pass the layer over.
        if (
            isinstance(one.owner, ManifoldLayer)
            and one.owner.bias is not None
            and _clear_if_missing(one.owner.bias)
        ):
            one.owner.bias.zero_()
    missing = [one for one in loading if _clear_if_missing(one.weight)]
    kept = {one.weight: one.weight.clone() for one in built if _has_own_start(one)}
    result = original(model, *more, **options)
    for one in (*built, *missing):
        one.weight.copy_(kept[one.weight]) if one.weight in kept else _start(one)
    for one in loading:
        if (scale := scale_of(one.owner)) is not None and _clear_if_missing(scale):
            scale.fill_(1)
            apply_entries(
                model, [pair for pair in recorded(model) if pair[0] == one and pair[1].get("folded")]
            )
        if is_rotated(one.owner):
            one.owner.get_parameter("weight").requires_grad_(False)  # loading thaws every weight
        warn_if_loaded_off(one.name, one.weight, one.layout)
    return result


def resize_token_embeddings(original: Any, model: Any, /, *more: Any, **options: Any) -> Any:
    """It replaces the output layer by a plain one that has the rows of its weight."""
    old = model.get_output_embeddings()
    sizes = dict(zip(("new_num_tokens", "pad_to_multiple_of"), more, strict=False)) | options
    if old is not None and any(map(is_foldable, old.modules())):
        rows, multiple = len(model.get_input_embeddings().weight), sizes.get("pad_to_multiple_of") or 1
        if sizes.get("new_num_tokens") not in (None, rows) or rows % multiple:
            raise ValueError(
                "resizing would drop the scale or rotation of the output layer, and change its logits: "
                "resize `quotorch.nn.release(model)`, which folds that into the weight"
            )
    result = original(model, *more, **options)
    new = model.get_output_embeddings()
    if new is not old and has_constraints(old) and not has_constraints(new):
        warnings.warn(
            "the output layer was replaced by a resized copy, so its constraint is lost: "
            "call `quotorch.nn.constrain` on it again",
            stacklevel=3,
        )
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
