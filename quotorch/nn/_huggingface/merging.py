"""Keeps PEFT from changing a model's outputs as it moves an adapter into a weight, or out of one.

PEFT adds the adapter to `weight`, where a layer's scale or rotation would act on it too.
"""

import warnings
from typing import Any

from torch import nn

from quotorch._geometry.parameters import has_manifold, manifold_of
from quotorch._geometry.weights import WeightManifold
from quotorch._torch.sharding import whole
from quotorch.nn._huggingface.classes import TUNER_LAYER, is_a
from quotorch.nn._layer import scale_of
from quotorch.nn._matching import weights_of
from quotorch.nn._nearest_point import why_off
from quotorch.nn._owned_parameters import drop
from quotorch.nn._rotation import is_rotated


def inject_adapter(original: Any, tuner: Any, /, *more: Any, **options: Any) -> Any:
    """Some ways to start an adapter, such as PiSSA, subtract it from the weight."""
    named = any(
        isinstance(getattr(one, "init_lora_weights", None), str) for one in tuner.peft_config.values()
    )
    watched = [
        (one, one.weight.detach().clone())
        for one in (weights_of(tuner.model) if named else ())
        if (has_manifold(one.weight) or is_rotated(one.owner)) and not one.weight.is_meta
    ]
    result = original(tuner, *more, **options)
    for one in (one for one, before in watched if not one.weight.equal(before)):
        acts = _acts_after_its_weight(one.owner)
        if acts or (has_manifold(one.weight) and why_off(one.weight, one.layout)):
            harm = "changes the outputs under its scale or rotation" if acts else "takes it off its manifold"
            warnings.warn(
                f"this `init_lora_weights` subtracts the adapter from {one.name}, which {harm}: "
                "add the adapter to `quotorch.nn.release(model)`, or start it in the default way",
                stacklevel=3,
            )
            break
    return result


def merge(original: Any, model: Any, /, *more: Any, **options: Any) -> Any:
    _check_mergeable(model)  # all layers first, so that a refusal leaves none of them merged
    return original(model, *more, **options)


def merge_and_unload(original: Any, tuner: Any, /, *more: Any, **options: Any) -> Any:
    """This merge is for good, so a weight that it takes off its manifold becomes a plain one."""
    _check_mergeable(tuner)
    bases = [layer.get_base_layer() for layer in _adapted(tuner).values()]
    model = original(tuner, *more, **options)
    lost = []
    for weight in (weight for base in bases for weight in base.parameters()):
        layout = manifold_of(weight)
        if isinstance(layout, WeightManifold) and not weight.is_meta and why_off(weight, layout):
            lost.append(layout.label)
            drop(model, weight)
    if lost:
        others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        warnings.warn(
            f"merging took {lost[0]}{others} off its manifold, so the constraint is dropped. The outputs are "
            "the same. Merge `quotorch.nn.release(model)` to drop every constraint without this warning",
            stacklevel=3,
        )
    return model


def check_foldable(model: nn.Module) -> None:
    """DoRA divides by the norms of the weight as it is stored, so folding anything into it changes them."""
    for name, layer in _adapted(model).items():
        if any(getattr(layer, "use_dora", {}).values()) and _acts_after_its_weight(layer.get_base_layer()):
            raise ValueError(
                f"the scale or rotation of {name} cannot be folded under a DoRA adapter: "
                "`release` the model before you add the adapter"
            )


def _check_mergeable(model: nn.Module) -> None:
    for name, layer in _adapted(model).items():
        if _acts_after_its_weight(layer.get_base_layer()):
            raise ValueError(
                f"merging into {name or 'this layer'} would change the outputs, because it has a scale or a "
                "rotation: merge `quotorch.nn.release(model)`, which folds that into the weight"
            )


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if is_a(layer, TUNER_LAYER)}


def _acts_after_its_weight(layer: nn.Module) -> bool:
    scale = scale_of(layer)
    return is_rotated(layer) or (scale is not None and (scale.is_meta or bool((whole(scale) != 1).any())))
