"""Chooses the `Chart` for a point: the manifold's own, or else one built on geoopt's interface.

A chart works in the ambient space's coordinates, with the metric as a preconditioner. So one solver serves
every manifold, and no vector is ever transported.
"""

import geoopt
import torch
from torch import Tensor

from quotorch._flat_chart import FlatChart
from quotorch._protocols import Chart, has_chart


class GeooptChart:
    """A `Chart` for any geoopt manifold. Its methods are given copies, as some write into their arguments.

    With Π for `proju`, the differential is Πᵀ∇, and the Hessian is its derivative. That is the Riemannian
    Hessian if the metric is the ambient dot product. Under any other metric it differs from that by a
    multiple of the gradient, so Newton's steps converge as fast.
    """

    preconditions = True

    def __init__(self, manifold: geoopt.Manifold, x: Tensor, euclidean: Tensor) -> None:
        self.manifold, self.x, self.euclidean = manifold, x, euclidean
        self.differential = self._felt(euclidean)

    def precondition(self, covector: Tensor) -> Tensor:
        return self.manifold.egrad2rgrad(self.x.clone(), covector.clone())

    def gradient(self) -> Tensor:
        return self.precondition(self.differential)

    def tangent_(self, u: Tensor) -> Tensor:
        return self.manifold.proju(self.x.clone(), u)

    def retract(self, u: Tensor, length: float) -> Tensor:
        return self.manifold.retr(self.x.clone(), u * length)

    def hessian(self, u: Tensor, euclidean_product: Tensor) -> Tensor:
        with torch.enable_grad():
            x = self.x.clone().requires_grad_()
            projected = self.manifold.proju(x.clone(), u.clone())
            if projected.requires_grad:  # the tangent space turns as x moves
                bending = torch.autograd.grad(projected, x, self.euclidean, materialize_grads=True)[0]
                euclidean_product = euclidean_product + bending
        return self._felt(euclidean_product)

    def _felt(self, covector: Tensor) -> Tensor:
        """Apply Πᵀ to a covector.

        Πᵀ differs from Π where the projection is oblique, as on the hyperboloid.
        """
        with torch.enable_grad():
            u = torch.zeros_like(self.x, requires_grad=True)
            return torch.autograd.grad(self.manifold.proju(self.x.clone(), u.clone()), u, covector)[0]


def chart_at(
    manifold: geoopt.Manifold | None, x: Tensor, euclidean: Tensor, previous: Chart | None = None
) -> Chart:
    if manifold is None:
        return FlatChart(x, euclidean)
    if has_chart(manifold):
        return manifold._chart(x, euclidean, previous)
    return GeooptChart(manifold, x, euclidean)


def with_true_retraction(manifold: geoopt.Manifold | None) -> geoopt.Manifold | None:
    """Replace a geoopt manifold whose `retr` does not start along the given vector, as line searches need.

    `Scaled` divides a step by its scale, and `CanonicalStiefel` doubles a part of it. Each is replaced by a
    manifold with the same points.
    """
    while isinstance(manifold, geoopt.Scaled):
        manifold = manifold.base
    return geoopt.EuclideanStiefel() if isinstance(manifold, geoopt.CanonicalStiefel) else manifold
