"""The Hugging Face models that the wrappers have seen. torch does not link a module to its parent."""

import weakref
from typing import Any

_models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # a module may have no hash


def remember(model: Any) -> None:
    _models[id(model)] = model


def models_around(module: Any) -> list[Any]:
    built = [model for model in list(_models.values()) if "training" in vars(model)]
    return [model for model in built if any(one is module for one in model.modules())]
