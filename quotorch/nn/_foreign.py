"""Recognizes the modules of Transformers, PEFT and sentence-transformers, and imports none of them.

A module of a library can exist only once that library is loaded.
"""

import inspect
import sys

CONV1D = "transformers.pytorch_utils.Conv1D"
PRETRAINED = "transformers.modeling_utils.PreTrainedModel"
PEFT_MODEL = "peft.peft_model.PeftModel"
TUNER = "peft.tuners.tuners_utils.BaseTuner"
TUNER_LAYER = "peft.tuners.tuners_utils.BaseTunerLayer"
SENTENCE_MODELS = tuple(
    f"sentence_transformers.{name}" for name in ("SentenceTransformer", "CrossEncoder", "SparseEncoder")
)


def has_transformers() -> bool:
    """Whether any of their models can exist. It is quick, for hooks that every torch module runs."""
    return "transformers.modeling_utils" in sys.modules


def loaded(*paths: str) -> tuple[type, ...]:
    """Those of these classes whose library is loaded."""
    places = (path.rpartition(".") for path in paths)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    return tuple(kind for kind in found if kind is not None)


def is_a(module: object, *paths: str) -> bool:
    return isinstance(module, loaded(*paths))


def in_a_models_constructor() -> bool:
    """Whether the `__init__` of a Transformers model is running, as it will again in `from_pretrained`."""
    frame = inspect.currentframe() if has_transformers() else None
    while frame is not None:
        if frame.f_code.co_name == "__init__" and is_a(frame.f_locals.get("self"), PRETRAINED):
            return True
        frame = frame.f_back
    return False
