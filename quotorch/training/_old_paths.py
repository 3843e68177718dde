"""Keeps the import paths of modules that used to be in `quotorch.training`.

A model that was pickled whole names its classes by those paths.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the modules of quotorch that now hold its names.
MOVED = {
    "backbones": ["models.backbones"],
    "checkpoint": ["runs.checkpoint"],
    "data": ["data"],
    "data.arrays": ["data.arrays"],
    "data.published": ["data.published"],
    "data.reading": ["data.reading"],
    "data.samples": ["data.samples"],
    "data.table": ["data.table"],
    "export": ["models.export"],
    "features": ["models.features", "models.cache"],
    "groups": ["data.groups", "samplers._ready_groups"],
    "holdout": ["data.holdout"],
    "images": ["data.images", "data.decoding"],
    "loading": ["data.batches"],
    "machine": ["_machine"],
    "model": ["models.embedder", "models.backbones"],
    "report": ["runs.report"],
    "run": ["runs.folder"],
    "scoring": ["runs.scores"],
    "search": ["search.embedding", "search.picture"],
    "storage": ["runs.storage"],
    "summary": ["runs.summary"],
}


class _Forwarding(ModuleType):
    """Imports the new module only when a name is asked for, because most of them load torch."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__" or not name.startswith("_"):
            names: dict[str, Any] = {}
            for path in reversed(MOVED[self.__name__.removeprefix("quotorch.training.")]):
                names |= vars(importlib.import_module(f"quotorch.{path}"))
            names["__all__"] = [one for one in names if not one.startswith("_")]
            if name in names:
                return names[name]
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def register() -> None:
    for old in MOVED:
        path = f"quotorch.training.{old}"
        parent, _, leaf = path.rpartition(".")
        sys.modules[path] = _Forwarding(path)
        sys.modules[path].__spec__ = ModuleSpec(path, None)
        setattr(sys.modules[parent], leaf, sys.modules[path])
