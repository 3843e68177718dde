"""Finds the Hugging Face models that hold a module, which torch does not link to its parent.

torch's registration hooks show each module that is built. No hook sees one being copied or unpickled, so the
models around such a module are found by a search of all live objects. One search serves every module that is
alive at the time.
"""

import gc
import itertools
import weakref

from torch import nn

from quotorch._torch_internals import parameter_dict
from quotorch.nn import _foreign

_MODELS = (_foreign.PRETRAINED, _foreign.PEFT_MODEL, _foreign.TUNER, *_foreign.SENTENCE_MODELS)
# These are keyed by id, because a module need not be hashable.
_models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
# Modules that were never seen, and got a part since the last search. An unknown model may now hold that part.
_strays: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def models_around(module: nn.Module) -> list[nn.Module]:
    if not _foreign.has_transformers():
        return []
    if _strays or id(module) not in _seen:
        _search()
    return [model for model in list(_models.values()) if any(one is module for one in model.modules())]


def note_growth(module: nn.Module, *, by_part: bool) -> None:
    """Call this before a module gets a parameter or a part. One that has neither yet is being built."""
    if id(module) in _seen:
        return
    if next(module.children(), None) is None and all(one is None for one in parameter_dict(module).values()):
        _seen[id(module)] = module
        if _foreign.is_a(module, *_MODELS):
            _models[id(module)] = module
    elif by_part:
        _strays[id(module)] = module


def _search() -> None:
    kinds: set[type] = set()
    unseen: list[type] = [nn.Module]
    while unseen:
        kinds.add(kind := unseen.pop())
        unseen += type.__subclasses__(kind)
    objects, models = gc.get_objects(), _foreign.loaded(*_MODELS)
    module: nn.Module
    for module in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
        if "training" in vars(module):  # or its constructor has failed early
            _seen[id(module)] = module
            if issubclass(type(module), models):
                _models[id(module)] = module
    _strays.clear()
