"""Stochastic optimizers for whole models, and `minimize`, which solves a fixed problem to convergence."""

from quotorch.optim import _guard  # noqa: F401 (it registers a hook)
from quotorch.optim._adam import RiemannianAdam
from quotorch.optim._averaging import averaging_fn
from quotorch.optim._rmsprop import RiemannianRMSprop
from quotorch.optim._sgd import RiemannianSGD
from quotorch.optim._solve.minimize import minimize

__all__ = ["RiemannianAdam", "RiemannianRMSprop", "RiemannianSGD", "averaging_fn", "minimize"]
