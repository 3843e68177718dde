"""Keeps PEFT from changing a model's outputs as it moves an adapter into a weight, or out of one.

PEFT adds the adapter to `weight`, where a layer's scale or rotation would act on it too.
"""

import copy
import sys
import warnings
from typing import Any

from torch import nn

from quotorch._geometry.parameters import has_manifold, manifold_of
from quotorch._geometry.weights import WeightManifold
from quotorch._torch.internals import parameter_dict
from quotorch._torch.sharding import whole
from quotorch.nn._huggingface.classes import TUNER_LAYER, is_a
from quotorch.nn._layer import scale_of
from quotorch.nn._nearest_point import why_off
from quotorch.nn._owned_parameters import drop
from quotorch.nn._rotation import is_rotated
from quotorch.nn._stock_parts import is_foldable

# These adapters call the layer that they wrap, and so keep its scale or rotation. Others read its weight.
_CALL_THEIR_BASE = {"LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "FOURIERFT", "VBLORA", "ROAD"}
_LEAVE_THE_WEIGHT = {"gaussian", "orthogonal", "eva"}  # of the named ways to start a LoRA


def inject_adapter(
    original: Any, tuner: Any, /, model: Any, adapter_name: str, *more: Any, **options: Any
) -> Any:
    config = tuner.peft_config[adapter_name]
    start = getattr(config, "init_lora_weights", None)
    rewrites = isinstance(start, str) and start.lower() not in _LEAVE_THE_WEIGHT
    kind = getattr(config.peft_type, "value", config.peft_type)
    parameters = tuple(f".{one}" for one in getattr(config, "target_parameters", None) or ())
    # DoRA and a LoRA on a parameter depend on the weight as it is stored, and saving folds the parts into it.
    reads = kind not in _CALL_THEIR_BASE or getattr(config, "use_dora", False)
    for path, layer in model.named_modules() if rewrites or reads or parameters else ():
        name = path.replace(".base_layer", "")
        is_at_risk = is_foldable(layer) or (rewrites and has_manifold(parameter_dict(layer).get("weight")))
        if is_at_risk and (
            f".{name}.weight".endswith(parameters)
            or ((rewrites or reads) and _is_target(tuner, model, config, name, layer))
        ):
            harm = (
                f"init_lora_weights={start!r} rewrites the constrained weight"
                if rewrites
                else f"this kind of {kind} adapter may skip the scale or rotation"
            )
            raise ValueError(
                f"{harm} of {name}: add the adapter to `quotorch.nn.release(model)`, or use plain LoRA "
                "with its default start"
            )
    return original(tuner, model, adapter_name, *more, **options)


def _is_target(tuner: Any, model: Any, config: Any, name: str, layer: nn.Module) -> bool:
    """PEFT resolves its two shorthands only as it adds the adapter."""
    config = copy.copy(config)
    if getattr(config, "target_modules", None) is None:
        model_type = getattr(getattr(model, "config", None), "model_type", None)
        config.target_modules = getattr(tuner, "target_module_mapping", {}).get(model_type, "all-linear")
    if config.target_modules == "all-linear":
        return layer is not getattr(model, "get_output_embeddings", lambda: None)()
    return bool(sys.modules["peft.tuners.tuners_utils"].check_target_module_exists(config, name))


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
