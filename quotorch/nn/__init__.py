"""Layers whose weight lies on a manifold, a way to constrain any other weight, and few-shot networks."""

import importlib
from typing import TYPE_CHECKING, Any

from quotorch._util.imports import publish

if TYPE_CHECKING:
    from quotorch.nn._constrain import constrain, rotate
    from quotorch.nn._conv import QuotientConv2d, StiefelConv2d
    from quotorch.nn._fewshot import ConvNet4, PrototypicalNetwork, RelationNetwork
    from quotorch.nn._huggingface.restore import restore
    from quotorch.nn._linear import QuotientLinear, StiefelLinear
    from quotorch.nn._release import release

__all__ = [
    "ConvNet4",
    "PrototypicalNetwork",
    "QuotientConv2d",
    "QuotientLinear",
    "RelationNetwork",
    "StiefelConv2d",
    "StiefelLinear",
    "constrain",
    "release",
    "restore",
    "rotate",
]

# They load on first use, as `import quotorch` passes through this package. Pickles name the others.
_DEFINED_IN = {
    "_constrain": ("constrain", "rotate"),
    "_conv": ("QuotientConv2d", "StiefelConv2d"),
    "_fewshot": ("ConvNet4", "PrototypicalNetwork", "RelationNetwork", "_MapRelation", "_VectorRelation"),
    "_huggingface.restore": ("restore",),
    "_linear": ("QuotientLinear", "StiefelLinear"),
    "_owned_parameters": ("OwnedParameters", "retag_after_loading", "warn_if_off_manifold"),
    "_release": ("release",),
    "_rotation": ("rotate_outputs", "unfold_on_loading"),
}


def __getattr__(name: str) -> Any:
    if not any(name in names for names in _DEFINED_IN.values()):
        raise AttributeError(f"module 'quotorch.nn' has no attribute {name!r}")
    importlib.import_module("quotorch._geometry")
    for module, names in _DEFINED_IN.items():
        publish(__name__, *(getattr(importlib.import_module(f"{__name__}.{module}"), one) for one in names))
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
