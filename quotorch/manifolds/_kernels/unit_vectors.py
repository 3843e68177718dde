"""A step on `Oblique` in place, for a real point on the CPU. The formulas' time goes into new tensors."""

from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.steps import ProjectingStep, inherits
from quotorch.manifolds._linalg import is_differentiated
from quotorch.manifolds._oblique import Oblique


class UnitVectors(ProjectingStep):
    def __init__(self, manifold: Any, x: Tensor) -> None:
        super().__init__(manifold, x)
        self.products: Tensor | None = None

    def gradient(self, euclidean: Tensor, decay: float = 0.0, *, projected: bool = False) -> Tensor:
        return euclidean  # the lengths are constant, so there is nothing to decay

    def tangent_gradient(self, euclidean: Tensor, decay: float) -> Tensor:
        return self.project(euclidean)

    def project(self, u: Tensor) -> Tensor:
        return torch.addcmul(u, self.x, self._dots(self.x, u), value=-1)

    def project_(self, u: Tensor) -> Tensor:
        return u.addcmul_(self.x, self._dots(self.x, u), value=-1)

    def second_moment(self, u: Tensor) -> Tensor:
        if not inherits(self.manifold, Oblique, "second_moment", "component_inner"):
            return super().second_moment(u)
        return self._dots(u, u).div_(u.shape[self.manifold.dim])

    def retract_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        x = self.x.add_(direction, alpha=float(length))
        squares = self._dots(x, x)
        if squares.max().item() < torch.inf:
            x.div_(squares.sqrt_())
        else:
            x.copy_(self.manifold.retr(x, torch.zeros_like(x)))
        self.products = None

    def _dots(self, u: Tensor, v: Tensor) -> Tensor:
        if is_differentiated(u) or is_differentiated(v):  # autograd refuses `out=`
            return (u * v).sum(self.manifold.dim, keepdim=True)
        self.products = torch.mul(u, v, out=self.products)
        return self.products.sum(self.manifold.dim, keepdim=True)
