"""Wraps the public methods by which Hugging Face's libraries save, load, initialize, resize and merge.

Those libraries have no hooks for that. A wrapper calls the library's own method and nothing else, unless the
model has a constraint, or a record of one. This file loads nothing heavy, because `import quotorch` runs it.
"""

import functools
import importlib
import inspect
import sys
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from quotorch._util.imports import after_import
from quotorch.nn._huggingface.classes import PRETRAINED, SENTENCE_MODELS, is_a, loaded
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
    load = library.PreTrainedModel.from_pretrained.__func__
    library.PreTrainedModel.from_pretrained = classmethod(_restoring(load))
    library.PreTrainedModel.load_adapter = _restoring(library.PreTrainedModel.load_adapter)


def _wrap_peft(library: ModuleType) -> None:
    tuners = library.tuners.tuners_utils
    _wrap(library.PeftModel, "save_pretrained", "saving.save_adapters")
    library.PeftModel.load_adapter = _restoring(_with_unfolded_parts(library.PeftModel.load_adapter))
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
        kind.__init__ = _restoring(kind.__init__, is_whole=True)  # type: ignore[misc]


def _restoring(load: Any, *, is_whole: bool = False) -> Any:
    """`load` returns a model if it is called on a class, and otherwise loads into its first argument."""

    @functools.wraps(load)
    def wrapper(first: Any, /, *arguments: Any, **options: Any) -> Any:
        result = load(first, *arguments, **options)
        model = (result[0] if isinstance(result, tuple) else result) if isinstance(first, type) else first
        if any(map(_has_record, model.modules())):
            _ours("restore.restore_loaded")(model, is_whole=is_whole)
        return result

    return wrapper


def _has_record(module: Any) -> bool:
    own = vars(module)
    places = [vars(own["config"])] if is_a(module, PRETRAINED) else []
    places += [
        getattr(config, "auto_mapping", None) or {} for config in (own.get("peft_config") or {}).values()
    ]
    return any(name.startswith("quotorch") for place in places for name in place)


def _with_unfolded_parts(load_adapter: Any) -> Any:
    def route(model: Any, state: dict[str, Any], *_: Any) -> None:
        if any(key.endswith("_unfolded") for key in state):
            _ours("folding.route_unfolded")(model, state)

    @functools.wraps(load_adapter)
    def wrapper(model: Any, /, *arguments: Any, **options: Any) -> Any:
        with model.register_load_state_dict_pre_hook(route):
            return load_adapter(model, *arguments, **options)

    return wrapper


def _ours(name: str) -> Any:
    importlib.import_module("quotorch.nn").__getattr__("release")  # so that pickles get the public names
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)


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
        handle, outer = _ours(ours), _running.set((*_running.get(), call))
        try:
            return handle(original, self, *arguments, **options)
        finally:
            _running.reset(outer)

    return wrapper
