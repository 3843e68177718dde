"""The `Chart` of a flat space."""

import torch
from torch import Tensor


class FlatChart:
    """It serves a parameter with no manifold, and is the base of the quotient's charts."""

    preconditions = False

    def __init__(self, x: Tensor, euclidean: Tensor) -> None:
        self.x, self.differential = x, euclidean

    def precondition(self, covector: Tensor) -> Tensor:
        return covector

    def gradient(self) -> Tensor:
        return self.precondition(self.differential)

    def tangent_(self, u: Tensor) -> Tensor:
        return u

    def retract(self, u: Tensor, length: float) -> Tensor:
        return torch.add(self.x, u, alpha=length)

    def hessian(self, u: Tensor, euclidean_product: Tensor) -> Tensor:
        return euclidean_product
