"""All that is known of what earlier releases stored, so that it still opens. Nothing here loads torch."""

import importlib
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

# A pickle names each class by the module that held it. For each such module, where those are now.
MOVED = {
    "training.images": {"Preprocessing": "data.images"},
    "training.model": {
        "Architecture": "models.embedder",
        "Backbone": "models.backbones",
        "Embedder": "models.embedder",
        "Head": "models.embedder",
    },
}
# The attributes that a class's oldest pickles lack, with the values that give their behaviour.
_ADDED_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "Embedder": {"text": None, "_columns": (), "_feature_range": None},
    "MetricLearner": {"keep_extremes": False, "_feature_range": None},
    "Orthonormal": {"precision": "full"},
    "WeightManifold": {"flipped": False, "batched": False},
}


def register_moved_modules() -> None:
    for old, homes in MOVED.items():
        module = sys.modules[f"quotorch.{old}"] = ModuleType(f"quotorch.{old}")
        module.__spec__ = ModuleSpec(module.__name__, None)
        vars(module)["__getattr__"] = _finder(homes)


def _finder(homes: Mapping[str, str]) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(name)
        return getattr(importlib.import_module(f"quotorch.{homes[name]}"), name)

    return find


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
