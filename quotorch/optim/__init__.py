"""Stochastic optimizers for whole models, and `minimize`, which solves a fixed problem to convergence."""

from quotorch import _geometry  # noqa: F401
from quotorch._util.imports import publish
from quotorch.optim._adam import RiemannianAdam
from quotorch.optim._averaging import averaging_fn
from quotorch.optim._psd.minimize_psd import minimize_psd
from quotorch.optim._rmsprop import RiemannianRMSprop
from quotorch.optim._sgd import RiemannianSGD
from quotorch.optim._solve.minimize import minimize
from quotorch.optim._solve.minimize_each import minimize_each

__all__ = [
    "RiemannianAdam",
    "RiemannianRMSprop",
    "RiemannianSGD",
    "averaging_fn",
    "minimize",
    "minimize_each",
    "minimize_psd",
]
publish(__name__)
