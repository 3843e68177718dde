"""The two geometries of an embedding layer, as geoopt manifolds of (..., n, p) matrices."""

from quotorch.manifolds._quotient import Quotient
from quotorch.manifolds._stiefel import Stiefel

__all__ = ["Quotient", "Stiefel"]
