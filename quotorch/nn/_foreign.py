"""Recognizes the modules of Transformers, PEFT and sentence-transformers, and imports none of them.

A module of a library can exist only once that library is loaded.
"""

import sys

CONV1D = "transformers.pytorch_utils.Conv1D"
PRETRAINED = "transformers.modeling_utils.PreTrainedModel"
PEFT_MODEL = "peft.peft_model.PeftModel"
TUNER = "peft.tuners.tuners_utils.BaseTuner"
TUNER_LAYER = "peft.tuners.tuners_utils.BaseTunerLayer"
SENTENCE_MODEL = "sentence_transformers.SentenceTransformer"


def loaded(*paths: str) -> tuple[type, ...]:
    """Those of these classes whose library is loaded."""
    places = (path.rpartition(".") for path in paths)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    return tuple(kind for kind in found if kind is not None)


def is_a(module: object, *paths: str) -> bool:
    return isinstance(module, loaded(*paths))
