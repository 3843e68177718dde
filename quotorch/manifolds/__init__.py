"""Manifolds of (..., n, p) matrices. Each is a `geoopt.Manifold`, and has all of that class's methods."""

from quotorch._geometry import guard  # noqa: F401
from quotorch._geometry.weights import WeightManifold
from quotorch._util.imports import publish
from quotorch.manifolds import _kernels  # noqa: F401
from quotorch.manifolds._grassmann import Grassmann
from quotorch.manifolds._quotient import Quotient
from quotorch.manifolds._rotations import SpecialOrthogonal
from quotorch.manifolds._stiefel import Stiefel

__all__ = ["Grassmann", "Quotient", "SpecialOrthogonal", "Stiefel"]
publish(__name__, WeightManifold)
