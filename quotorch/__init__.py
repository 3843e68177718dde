"""Riemannian optimization for metric learning, on PyTorch and geoopt."""

import importlib
import warnings
from typing import TYPE_CHECKING, Any

with warnings.catch_warnings():
    # geoopt scripts some functions as it is imported, and torch has deprecated that.
    warnings.filterwarnings("ignore", message=r"`torch\.jit\.script")
    import geoopt  # noqa: F401

from quotorch import evaluation, losses, manifolds, nn, optim, samplers, verify

if TYPE_CHECKING:
    from quotorch.training.job import train
    from quotorch.training.run import load

__version__ = "0.1.0"
__all__ = ["evaluation", "load", "losses", "manifolds", "nn", "optim", "samplers", "train", "verify"]

# These two bring in image and plotting libraries, so they are imported on first use.
_LAZY = {"load": "quotorch.training.run", "train": "quotorch.training.job"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'quotorch' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
