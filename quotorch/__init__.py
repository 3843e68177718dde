"""Riemannian optimization for metric learning, on PyTorch and geoopt."""

import warnings

with warnings.catch_warnings():
    # geoopt scripts some functions as it is imported, and torch has deprecated that.
    warnings.filterwarnings("ignore", message=r"`torch\.jit\.script")
    import geoopt  # noqa: F401

from quotorch import evaluation, losses, manifolds, nn, optim, samplers

__version__ = "0.1.0"
__all__ = ["evaluation", "losses", "manifolds", "nn", "optim", "samplers"]
