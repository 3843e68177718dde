"""Riemannian optimization and metric learning, on PyTorch and geoopt."""

import importlib
from typing import TYPE_CHECKING, Any

from quotorch._util.old_formats import register_moved_modules
from quotorch.nn._huggingface.patches import wrap_libraries

if TYPE_CHECKING:
    from quotorch import evaluation, losses, manifolds, nn, optim, samplers, search, verify
    from quotorch.metric.learner import MetricLearner
    from quotorch.runs.folder import load
    from quotorch.training.job import train

__version__ = "0.2.0"
__all__ = [
    "MetricLearner",
    "evaluation",
    "load",
    "losses",
    "manifolds",
    "nn",
    "optim",
    "samplers",
    "search",
    "train",
    "verify",
]

# Everything is imported on first use, because torch takes seconds to load and `--help` needs none of it.
_DEFINED_IN = {
    "MetricLearner": "quotorch.metric.learner",
    "load": "quotorch.runs.folder",
    "train": "quotorch.training.job",
}


def __getattr__(name: str) -> Any:
    if name in _DEFINED_IN:
        return getattr(importlib.import_module(_DEFINED_IN[name]), name)
    if name in __all__:
        return importlib.import_module(f"quotorch.{name}")
    raise AttributeError(f"module 'quotorch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_moved_modules()
wrap_libraries()
