"""Joins the Hugging Face models that hold a constrained weight: its *hosts*.

Those libraries have no hooks for saving, initializing or merging. So a host gets our version of those public
methods as attributes of its own, and each calls the method of the host's class. No class is changed, and no
model without a constraint.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from quotorch._torch_internals import parameter_dict
from quotorch.nn import _folding, _foreign, _merging, _saving, _starting
from quotorch.nn._ancestry import models_around, note_growth
from quotorch.nn._layer import BUILT_BY_MODEL
from quotorch.nn._ownership import OwnedParameters

_METHODS: dict[str, dict[str, Callable[..., Any]]] = {
    _foreign.PRETRAINED: {
        "save_pretrained": _saving.save_pretrained,
        "initialize_weights": _starting.initialize_weights,
    },
    _foreign.PEFT_MODEL: {"save_pretrained": _saving.save_adapters},
    _foreign.TUNER: {
        "inject_adapter": _merging.inject_adapter,
        "merge_adapter": _merging.merge_adapter,
        "merge_and_unload": _merging.merge_and_unload,
    },
    _foreign.TUNER_LAYER: {"merge": _merging.merge},
    **{
        path: {"save": _saving.save_sentence_model, "load_state_dict": _folding.load_state_dict}
        for path in _foreign.SENTENCE_MODELS
    },
}
_OURS = {function for methods in _METHODS.values() for function in methods.values()}


def join_hosts_of(module: nn.Module) -> None:
    """Join the hosts around and within a module that has a constraint."""
    if _foreign.has_transformers():
        _join([*models_around(module), module])


def leave_hosts(model: nn.Module) -> None:
    for module in model.modules():
        for mark in (_starting.BUILT_EMPTY, BUILT_BY_MODEL):
            vars(module).pop(mark, None)
        for name, value in list(vars(module).items()):
            if isinstance(value, functools.partial) and any(value.func is ours for ours in _OURS):
                del vars(module)[name]


def _join(models: list[nn.Module]) -> None:
    kinds = {kind: methods for path, methods in _METHODS.items() for kind in _foreign.loaded(path)}
    modules = {id(module): module for model in models for module in model.modules()}.values()
    # Only the constrained weights tell: `torch.Tensor(size)` makes a real parameter even on the meta device.
    owned = [one for one in map(parameter_dict, modules) if isinstance(one, OwnedParameters)]
    empty = any(getattr(one.get(name), "is_meta", False) for one in owned for name in one.manifolds)
    any_kind = tuple(kinds)
    for host in (module for module in modules if isinstance(module, any_kind)):
        for methods in (methods for kind, methods in kinds.items() if isinstance(host, kind)):
            for name, function in methods.items():
                vars(host).setdefault(name, functools.partial(function, host))
            if empty and "initialize_weights" in methods:
                vars(host)[_starting.BUILT_EMPTY] = True


def _on_new_part(parent: nn.Module, name: str, part: nn.Module | None) -> None:
    """Follow a constrained layer into a host, and a constrained model into a wrapper."""
    if part is None or not _foreign.has_transformers() or torch.compiler.is_compiling():
        return
    note_growth(parent, by_part=True)
    old = _part_of(parent, name)
    if old is not None and _is_constrained(old):
        _warn_if_resized(name, old, part)
    if _is_constrained(part):
        _join([*models_around(parent), parent, part])


def _on_new_parameter(module: nn.Module, *_: Any) -> None:
    if _foreign.has_transformers() and not torch.compiler.is_compiling():
        note_growth(module, by_part=False)


def _part_of(parent: nn.Module, name: str) -> nn.Module | None:
    try:
        part = nn.Module.__getattr__(parent, name)  # a wrapper's own would ask the part that it lacks as yet
    except AttributeError:
        return None
    return part if isinstance(part, nn.Module) else None


def _is_constrained(module: nn.Module) -> bool:
    return any(isinstance(parameter_dict(one), OwnedParameters) for one in module.modules())


def _warn_if_resized(name: str, old: nn.Module, new: nn.Module) -> None:
    """`resize_token_embeddings` replaces an untied output layer by a plain one that has its rows."""
    if isinstance(old, nn.Linear) and type(new) is nn.Linear and not _is_constrained(new):
        rows = min(len(old.weight), len(new.weight))
        real = not (old.weight.is_meta or new.weight.is_meta) and old.weight.device == new.weight.device
        if real and old.weight.shape != new.weight.shape and old.weight[:rows].equal(new.weight[:rows]):
            warnings.warn(
                f"{name} was replaced by a resized copy, so its constraint is lost: "
                "call `quotorch.nn.constrain` on it again",
                stacklevel=2,
            )


torch.nn.modules.module.register_module_module_registration_hook(_on_new_part)
torch.nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)
