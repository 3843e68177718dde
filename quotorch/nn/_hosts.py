"""Joins the Hugging Face models that hold a constrained weight: its *hosts*.

Those libraries have no hooks for saving, initializing or merging. So a host gets our version of those public
methods as attributes of its own, and each calls the method of the host's class. No class is changed, and no
model without a constraint.
"""

import functools
import gc
import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from quotorch._torch_internals import parameter_dict
from quotorch.nn import _folding, _foreign, _merging, _saving, _starting
from quotorch.nn._ownership import OwnedParameters

_METHODS: dict[str, dict[str, Callable[..., Any]]] = {
    _foreign.PRETRAINED: {
        "save_pretrained": _saving.save_pretrained,
        "initialize_weights": _starting.initialize_weights,
    },
    _foreign.PEFT_MODEL: {"save_pretrained": _saving.save_adapters},
    _foreign.TUNER: {"merge_adapter": _merging.merge_adapter, "merge_and_unload": _merging.merge_and_unload},
    _foreign.TUNER_LAYER: {"merge": _merging.merge},
    _foreign.SENTENCE_MODEL: {
        "save": _saving.save_sentence_model,
        "load_state_dict": _folding.load_state_dict,
    },
}
_MODELS = (_foreign.PRETRAINED, _foreign.PEFT_MODEL, _foreign.TUNER, _foreign.SENTENCE_MODEL)
_OURS = {function for methods in _METHODS.values() for function in methods.values()}
# These two spare most calls the search of `_find_all_hosts`: the hosts seen so far, constrained or not,
# and the layers that were seen being built, and that no module holds yet.
_known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_loose: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def join_hosts_of(module: nn.Module) -> None:
    """Join the hosts around and within a module that has a constraint."""
    if _foreign.loaded(_foreign.PRETRAINED) and id(module) not in _loose:
        _join([*_hosts_around(module, search=True), module])


def leave_hosts(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_starting.BUILT_EMPTY, None)
        for name, value in list(vars(module).items()):
            if isinstance(value, functools.partial) and any(value.func is ours for ours in _OURS):
                del vars(module)[name]


def _join(models: list[nn.Module]) -> None:
    kinds = {kind: methods for path, methods in _METHODS.items() for kind in _foreign.loaded(path)}
    empty = all(weight.is_meta for model in models for weight in model.parameters())
    for host in {id(module): module for model in models for module in model.modules()}.values():
        for methods in (methods for kind, methods in kinds.items() if isinstance(host, kind)):
            for name, function in methods.items():
                vars(host).setdefault(name, functools.partial(function, host))
            if empty and "initialize_weights" in methods:
                vars(host)[_starting.BUILT_EMPTY] = True


def _hosts_around(module: nn.Module, *, search: bool) -> list[nn.Module]:
    """No hook sees a host being copied or unpickled, so only a `search` finds those."""
    found = [host for host in list(_known.values()) if any(one is module for one in host.modules())]
    if found or not search:
        return found
    _find_all_hosts()
    return _hosts_around(module, search=False)


def _find_all_hosts() -> None:
    """A torch module does not know its parent, so the only way up is to look at every live object."""
    kinds: set[type] = set()
    unseen = list(_foreign.loaded(*_MODELS))
    while unseen:
        kinds.add(kind := unseen.pop())
        unseen += kind.__subclasses__()
    objects = gc.get_objects() if kinds else []
    for host in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
        if "training" in vars(host):  # or its constructor has failed early
            _known[id(host)] = host


def _on_new_part(parent: nn.Module, name: str, part: nn.Module | None) -> None:
    """Follow a constrained layer into a host, and a constrained model into a wrapper."""
    if part is None or not _foreign.loaded(_foreign.PRETRAINED):
        return
    _loose.pop(id(part), None)
    _loose.pop(id(parent), None)
    if _foreign.is_a(parent, *_MODELS):
        _known[id(parent)] = parent
    old = _part_of(parent, name)
    if old is not None and _is_constrained(old):
        _warn_if_resized(name, old, part)
    if _is_constrained(part):
        _join([*_hosts_around(parent, search=old is not None), parent, part])


def _on_new_parameter(module: nn.Module, *_: Any) -> None:
    empty = not parameter_dict(module) and next(module.children(), None) is None
    if empty and _foreign.loaded(_foreign.PRETRAINED) and not _foreign.is_a(module, *_MODELS):
        _loose[id(module)] = module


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


_find_all_hosts()  # a host may be under construction now, and be what first uses `quotorch.nn`
torch.nn.modules.module.register_module_module_registration_hook(_on_new_part)
torch.nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)
