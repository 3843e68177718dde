"""Wraps the public methods by which Hugging Face's libraries save, initialize, resize and merge.

Those libraries have no hooks for that. A wrapper calls the library's own method and nothing else, unless the
model has a constraint. This file loads nothing heavy, because `import quotorch` runs it.
"""

import functools
import importlib
import inspect
import sys
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from quotorch._util.imports import after_import
from quotorch.nn._huggingface.classes import SENTENCE_MODELS, loaded
from quotorch.nn._huggingface.parents import remember

# The calls under way. An override's call of `super()` must not do the work again.
_running: ContextVar[tuple[tuple[int, str | None], ...]] = ContextVar("running", default=())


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
    _wrap(tuners.BaseTuner, "__setstate__", None)
    _wrap(tuners.BaseTunerLayer, "merge", "merging.merge")


def _wrap_sentence_transformers(_: ModuleType) -> None:
    for kind in {
        next(one for one in model.__mro__ if "save" in vars(one)) for model in loaded(*SENTENCE_MODELS)
    }:
        _wrap(kind, "save", "saving.save_sentence_model")
        _wrap(kind, "load_state_dict", "folding.load_state_dict")


def _wrap(base: Any, name: str, ours: str | None) -> None:
    """Wrap the method, and each override of it in a subclass, now or later: one may not call `super()`."""
    if not hasattr(base, name):
        return
    kinds, announce = [base], vars(base).get("__init_subclass__")
    for kind in kinds:
        kinds += [one for one in kind.__subclasses__() if one not in kinds]
        if kind is base or name in vars(kind):
            setattr(kind, name, _wrapper(getattr(kind, name), ours))

    def wrap_subclass(kind: Any, **options: Any) -> None:
        (super(base, kind).__init_subclass__ if announce is None else announce.__get__(None, kind))(**options)
        if inspect.isfunction(vars(kind).get(name)):
            setattr(kind, name, _wrapper(vars(kind)[name], ours))

    base.__init_subclass__ = classmethod(wrap_subclass)


def _wrapper(original: Any, ours: str | None) -> Any:
    """`ours` is a function in this package. It gets the library's method, and then that one's arguments."""

    @functools.wraps(original)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
        remember(self)
        owned = sys.modules.get("quotorch.nn._owned_parameters")  # without which nothing is constrained
        call = (id(self), ours)
        if ours is None or owned is None or call in _running.get() or not owned.has_constraints(self):
            return original(self, *arguments, **options)
        module, function = ours.split(".")
        handle, outer = (
            getattr(importlib.import_module(f"{__package__}.{module}"), function),
            _running.set((*_running.get(), call)),
        )
        try:
            return handle(original, self, *arguments, **options)
        finally:
            _running.reset(outer)

    return wrapper
