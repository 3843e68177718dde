"""All that is known of what earlier releases stored, so that it still opens. Importing it loads no torch."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

# A pickle names each class and function by the module that held it. For each such module, their homes now.
MOVED = {
    "manifolds._weights": {"WeightManifold": "manifolds"},
    "metric.choosing": {"Trial": "metric.selection"},
    "nn._ownership": dict.fromkeys(("OwnedParameters", "retag_after_loading", "warn_if_off_manifold"), "nn"),
    "training.images": {"Preprocessing": "data.images"},
    "training.model": dict.fromkeys(("Architecture", "Embedder", "Head"), "models.embedder")
    | {"Backbone": "models.backbones"},
}
# Hugging Face models had these functions as attributes of their own, each in place of a method.
INSTANCE_WRAPPERS = {
    "nn._folding": {"load_state_dict": "load_state_dict"},
    "nn._merging": {name: name for name in ("inject_adapter", "merge", "merge_adapter", "merge_and_unload")},
    "nn._saving": {
        "save_pretrained": "save_pretrained",
        "save_adapters": "save_pretrained",
        "save_sentence_model": "save",
    },
    "nn._starting": {"initialize_weights": "initialize_weights"},
}
# The attributes that a class's oldest pickles lack, with the values that give their behaviour.
_ADDED_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "Embedder": {"text": None, "_columns": (), "_feature_range": None},
    "Head": {"constant": False},
    "MetricLearner": {"keep_extremes": False, "_feature_range": None, "_unit_inputs": False},
    "Orthonormal": {"precision": "full"},
    "WeightManifold": {"flipped": False, "batched": False},
}


def register_moved_modules() -> None:
    for old, homes in MOVED.items():
        _register(old, homes, lambda name, home: getattr(importlib.import_module(f"quotorch.{home}"), name))
    for old, methods in INSTANCE_WRAPPERS.items():
        _register(old, methods, lambda _, method: functools.partial(_call_class_method, method))


def _register(old: str, table: Mapping[str, str], find: Callable[[str, str], Any]) -> None:
    def attribute(name: str) -> Any:
        if name not in table:
            raise AttributeError(name)
        return find(name, table[name])

    module = sys.modules[f"quotorch.{old}"] = ModuleType(f"quotorch.{old}")
    module.__spec__ = ModuleSpec(module.__name__, None)
    vars(module)["__getattr__"] = attribute


def _call_class_method(method: str, model: Any, /, *arguments: Any, **options: Any) -> Any:
    return getattr(type(model), method)(model, *arguments, **options)


def drop_old_attributes(module: Any) -> None:
    """Remove those wrappers, and the marks that went with them."""
    for name, value in list(vars(module).items()):
        is_wrapper = (
            isinstance(value, functools.partial)
            and getattr(value.func, "func", value.func) is _call_class_method
        )
        if is_wrapper or name.startswith("_quotorch_built_"):
            del vars(module)[name]


def with_added_attributes(kind: Class) -> Class:
    """Give a class the attributes that its old pickles lack."""
    for name, value in _ADDED_ATTRIBUTES[kind.__name__].items():
        setattr(kind, name, value)
    return kind


def is_index_without_provenance(archive: Any) -> bool:
    """Whether an open .npz is an index from before `quotorch_model`. Its `paths` are its ids."""
    return (
        archive.files == ["embeddings", "paths", "labels"]
        and archive["labels"].dtype.kind == "U"
        and archive["embeddings"].dtype == "float32"
    )


def notes_without_checksum(metadata: Mapping[str, str]) -> str:
    """The notes of a safetensors file from before its entry `checked`."""
    return metadata.get("notes", "null")


def settings_to_resume(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run from before these two options took its labels and its features as they were."""
    of_features = "backbone" not in stored and "text_model" not in stored
    return {"exact_labels": True} | ({"keep_extremes": True} if of_features else {}) | dict(stored)


def has_logits_as_features(width: int) -> bool:
    """Whether a stored torchvision backbone kept a classifier that ends in a convolution, as SqueezeNet's."""
    return width == 1000


def old_split(codes: Any, share: float, seed: int, kept: Any, *, by_classes: bool) -> tuple[Any, Any, Any]:
    """The kind of hold-out and its two parts, for a run in batches whose `split_version` is 1."""
    import torch

    rows, sizes, random = torch.arange(len(codes)), codes.bincount(), torch.Generator().manual_seed(seed)
    spare = rows if kept is None else rows[~kept]
    divisible = (sizes >= 4) & (codes[spare].bincount(minlength=len(sizes)) >= 2)
    by_classes, held = by_classes or bool(divisible.sum() < 2), torch.zeros(len(codes), dtype=torch.bool)
    if by_classes:
        held = torch.isin(
            codes, torch.randperm(len(sizes), generator=random)[: max(2, round(share * len(sizes)))]
        )
    for code in () if by_classes else divisible.nonzero()[:, 0]:
        members = spare[codes[spare] == code]
        held[
            members[torch.randperm(len(members), generator=random)[: max(2, round(share * int(sizes[code])))]]
        ] = True
    return "classes" if by_classes else "samples", rows[~held], rows[held]
