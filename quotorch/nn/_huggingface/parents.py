"""The Hugging Face models that the wrappers have seen. torch does not link a module to its parent."""

import weakref
from typing import Any

from quotorch.nn._huggingface.classes import parts_of_adapters

_models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # a module may have no hash


def remember(model: Any) -> None:
    _models[id(model)] = model


def models_around(module: Any) -> list[Any]:
    built = [model for model in list(_models.values()) if "training" in vars(model)]
    return [model for model in built if any(one is module for one in model.modules())]


def check_adapters_save(module: Any, changed: list[Any]) -> None:
    """Refuse to change a weight of the base under a PEFT adapter, as saving the adapter would lose that."""
    holders = {id(one): one for model in (module, *models_around(module)) for one in model.modules()}
    for model in (one for one in holders.values() if vars(one).get("peft_config")):
        own, names = parts_of_adapters(model), {id(layer): name for name, layer in model.named_modules()}
        for one in (one for one in changed if id(one.owner) in names.keys() - own):
            if {"modules_to_save", "original_module"}.isdisjoint(names[id(one.owner)].split(".")):
                raise ValueError(
                    f"{one.label(module)} belongs to the base under an adapter, which PEFT does not save. "
                    "Change and save the base before you add the adapter, or list this layer in "
                    "`modules_to_save`"
                )
