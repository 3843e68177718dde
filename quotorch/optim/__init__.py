"""Optimizers for whole models: plain parameters move as under torch.optim, the rest on their manifolds."""

from quotorch.optim._adam import RiemannianAdam
from quotorch.optim._rmsprop import RiemannianRMSprop
from quotorch.optim._sgd import RiemannianSGD

__all__ = ["RiemannianAdam", "RiemannianRMSprop", "RiemannianSGD"]
