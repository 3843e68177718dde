"""Numerical checks of any geoopt manifold, and of the losses and models that use one."""

from quotorch import _geometry  # noqa: F401
from quotorch._util.imports import publish
from quotorch.verify._gradient import check_gradient
from quotorch.verify._hessian import check_hessian
from quotorch.verify._invariance import check_invariance
from quotorch.verify._manifold import check_manifold
from quotorch.verify._model import check_model
from quotorch.verify._report import Report

__all__ = ["Report", "check_gradient", "check_hessian", "check_invariance", "check_manifold", "check_model"]
publish(__name__)
