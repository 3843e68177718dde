"""Recognizes the modules of Transformers, PEFT and sentence-transformers, and imports none of them.

A module of a library can exist only once that library is loaded.
"""

import sys
from typing import Any

CONV1D = "transformers.pytorch_utils.Conv1D"
PRETRAINED = "transformers.modeling_utils.PreTrainedModel"
TUNER_LAYER = "peft.tuners.tuners_utils.BaseTunerLayer"
SENTENCE_MODELS = tuple(
    f"sentence_transformers.{name}"
    for name in ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")
)


def loaded(*paths: str) -> tuple[type, ...]:
    """Those of these classes whose library is loaded."""
    places = (path.rpartition(".") for path in paths)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    return tuple(kind for kind in found if kind is not None)


def is_a(module: object, *paths: str) -> bool:
    return isinstance(module, loaded(*paths))


def parts_of_adapters(model: Any) -> set[int]:
    """The ids of the modules that PEFT has put beside the layers that it adapts."""
    adapted = [layer for layer in model.modules() if is_a(layer, TUNER_LAYER)]
    parts = {id(part) for layer in adapted for part in layer.modules()}
    return parts - {id(part) for layer in adapted for part in layer.get_base_layer().modules()}
