"""Manifolds of (..., n, p) matrices. Each is a `geoopt.Manifold`, and has all of that class's methods."""

from quotorch import _geoopt, _guard  # noqa: F401
from quotorch.manifolds._grassmann import Grassmann
from quotorch.manifolds._quotient import Quotient
from quotorch.manifolds._rotations import SpecialOrthogonal
from quotorch.manifolds._stiefel import Stiefel

__all__ = ["Grassmann", "Quotient", "SpecialOrthogonal", "Stiefel"]
