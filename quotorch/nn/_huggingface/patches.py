"""Wraps the public methods by which Hugging Face's libraries save, initialize, resize and merge.

Those libraries have no hooks for that. A wrapper calls the library's own method and nothing else, unless the
model has a constraint. This file loads nothing heavy, because `import quotorch` runs it.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from quotorch._util.imports import after_import
from quotorch.nn._huggingface.classes import SENTENCE_MODELS, loaded
from quotorch.nn._huggingface.parents import remember


def wrap_libraries() -> None:
    after_import("transformers.modeling_utils", _wrap_transformers)
    after_import("peft", _wrap_peft)
    after_import("sentence_transformers", _wrap_sentence_transformers)


def _wrap_transformers(library: ModuleType) -> None:
    _wrap(library.PreTrainedModel, "save_pretrained", "saving.save_pretrained")
    _wrap(library.PreTrainedModel, "initialize_weights", "initializing.initialize_weights")
    _wrap(library.PreTrainedModel, "resize_token_embeddings", "initializing.resize_token_embeddings")
    _wrap(library.PreTrainedModel, "__setstate__", None)  # so that a copy is remembered too


def _wrap_peft(library: ModuleType) -> None:
    tuners = library.tuners.tuners_utils
    _wrap(library.PeftModel, "save_pretrained", "saving.save_adapters")
    _wrap(tuners.BaseTuner, "inject_adapter", "merging.inject_adapter")
    _wrap(tuners.BaseTuner, "merge_adapter", "merging.merge")
    _wrap(tuners.BaseTuner, "merge_and_unload", "merging.merge_and_unload")
    layers = [tuners.BaseTunerLayer]
    for layer in layers:  # each kind has a `merge` of its own
        layers += [one for one in layer.__subclasses__() if one not in layers]
        if "merge" in vars(layer):
            _wrap(layer, "merge", "merging.merge")


def _wrap_sentence_transformers(_: ModuleType) -> None:
    for kind in {
        next(one for one in model.__mro__ if "save" in vars(one)) for model in loaded(*SENTENCE_MODELS)
    }:
        _wrap(kind, "save", "saving.save_sentence_model")
        _wrap(kind, "load_state_dict", "folding.load_state_dict")


def _wrap(kind: type, name: str, ours: str | None) -> None:
    """`ours` is a function in this package. It gets the library's method, and then that one's arguments."""
    if (original := getattr(kind, name, None)) is None:
        return

    @functools.wraps(original)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> Any:
        remember(model)
        owned = sys.modules.get("quotorch.nn._owned_parameters")  # without which nothing is constrained
        if ours is None or owned is None or not owned.has_constraints(model):
            return original(model, *arguments, **options)
        module, function = ours.split(".")
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)(
            original, model, *arguments, **options
        )

    setattr(kind, name, wrapper)
