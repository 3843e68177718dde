"""Manifolds of (..., n, p) matrices. Each is a `geoopt.Manifold`, and has all of that class's methods."""

from quotorch._geometry import any_optimizer  # noqa: F401
from quotorch._geometry.manifold import EmbeddedManifold
from quotorch._geometry.padded import Padded
from quotorch._geometry.weights import WeightManifold
from quotorch._util.imports import publish
from quotorch.manifolds import _kernels  # noqa: F401
from quotorch.manifolds._fixed_rank import FixedRank
from quotorch.manifolds._generalized_stiefel import GeneralizedStiefel
from quotorch.manifolds._grassmann import Grassmann
from quotorch.manifolds._oblique import Oblique
from quotorch.manifolds._positive_definite import PositiveDefinite
from quotorch.manifolds._quotient import Quotient
from quotorch.manifolds._rotations import SpecialOrthogonal
from quotorch.manifolds._stiefel import Stiefel

__all__ = [
    "EmbeddedManifold",
    "FixedRank",
    "GeneralizedStiefel",
    "Grassmann",
    "Oblique",
    "PositiveDefinite",
    "Quotient",
    "SpecialOrthogonal",
    "Stiefel",
]
publish(__name__, WeightManifold, Padded)
