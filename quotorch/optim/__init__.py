"""Optimizers for whole models: plain parameters move as under torch.optim, the rest on their manifolds."""

from quotorch.optim import _guard  # noqa: F401 (it registers a hook)
from quotorch.optim._adam import RiemannianAdam
from quotorch.optim._averaging import averaging_fn
from quotorch.optim._rmsprop import RiemannianRMSprop
from quotorch.optim._sgd import RiemannianSGD

__all__ = ["RiemannianAdam", "RiemannianRMSprop", "RiemannianSGD", "averaging_fn"]
