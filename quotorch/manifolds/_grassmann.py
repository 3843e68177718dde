"""The Grassmann manifold of p-dimensional subspaces: St(p, n)/O(p), or St(p, n)/U(p) for complex points.

A subspace is stored as any orthonormal basis U. Tangent vectors have Uᴴξ = 0, and the projection is
ξ − UUᴴξ. Distances come from the principal angles between two subspaces. Source: Edelman, Arias and
Smith (1998). Where an angle is a right angle, `logmap` gives one of several shortest paths.
"""

import math

import torch
from torch import Tensor

from quotorch._torch.precision import in_working_precision, widest
from quotorch.manifolds._linalg import angles, polar_without_waiting
from quotorch.manifolds._orthonormal import Orthonormal


class Grassmann(Orthonormal):
    """Subspaces, stored as real or complex (..., n, p) matrices with orthonormal columns.

    Only the span of the columns matters. So this manifold suits a cost that is the same for U and UR, for
    every orthogonal or unitary R. A step never turns the basis within its span, so use `Stiefel` for any
    other cost.

    Args:
        precision: With `"mixed"`, the optimizers find a step's corrections in bfloat16, on a CPU that has
            instructions for that. The weight stays in float32, within 1e-4 of orthonormal. Elsewhere it is
            the same as `"full"`.
    """

    name = "Grassmann"

    @in_working_precision
    def proj_vertical(self, x: Tensor, u: Tensor) -> Tensor:
        """Take the part of a vector that only turns the basis within its span.

        Args:
            x: A point.
            u: Any tensor of the point's shape.

        Returns:
            The vertical part of `u`.
        """
        self._assert_check_shape(x.shape, "x")
        overlap = x.mH @ u
        return x @ ((overlap - overlap.mH) / 2)

    @in_working_precision
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Project v·xᴴy at y. The factor xᴴy turns `v` into y's basis, so any bases may be given."""
        return self.proju(y, v @ (x.mH @ y))

    @in_working_precision
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """The tangent vector at `x` whose geodesic ends in the span of `y`."""
        x, y = widest(x), widest(y)
        left, cosines, right = torch.linalg.svd(x.mH @ y)
        normal = self.proju(x, y) @ right.mH  # its columns are orthogonal, and as long as the sines
        angle = torch.atan2(torch.linalg.vector_norm(normal, dim=-2), cosines)
        return (normal / torch.sinc(angle / math.pi).unsqueeze(-2)) @ left.mH

    @in_working_precision
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """The 2-norm of the principal angles between the two spans."""
        principal = angles(self.proju(x, y), x.mH @ y)
        return torch.linalg.vector_norm(principal.unsqueeze(-1), dim=(-2, -1), keepdim=keepdim)

    @in_working_precision
    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        return super().blend(x, y @ polar_without_waiting(y.mH @ x), weight)

    def _not_tangent(self, overlap: Tensor) -> Tensor:
        return overlap
