"""A step between orthonormal matrices in four n×p×p products: two to project, and two to orthonormalize.

Cholesky QR gives the factor Q of y = QR as yR⁻¹, with R = chol(yᴴy).
"""

from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.steps import ProjectingStep
from quotorch._torch.devices import reads_are_free
from quotorch._torch.products import add_product_, gram_of, product
from quotorch.manifolds._grassmann import Grassmann
from quotorch.manifolds._linalg import identity_like, inverse_cholesky_factor, q_factor, sym
from quotorch.manifolds._rotations import SpecialOrthogonal, orientation

MOST_AMPLIFICATION = 8.0  # of rounding errors. Past it, the formula's Householder QR takes over.
BLOCK = 128  # columns in a block, at most. Narrower products run below BLAS's full speed.
_NEAR_IDENTITY = 0.75  # blocks are safe if every eigenvalue of yᴴy is within this of 1


class CholeskyQR(ProjectingStep):
    scratch: Tensor | None = None  # for x + step

    def __init__(self, manifold: Any, x: Tensor) -> None:
        self.manifold, self.x = manifold, x
        self.turns_vectors, self.keeps_sign = (
            isinstance(manifold, Grassmann),
            isinstance(manifold, SpecialOrthogonal),
        )

    def gradient(self, euclidean: Tensor, decay: float = 0.0, *, projected: bool = False) -> Tensor:
        return euclidean  # ‖x‖ is constant, so there is nothing to decay

    def project_(self, u: Tensor) -> Tensor:
        return add_product_(u, self.x, self.manifold._not_tangent(product(self.x.mH, u)), alpha=-1)

    def retract_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        manifold, x = self.manifold, self.x
        before = x.clone() if carried and self.turns_vectors else None
        if manifold.retraction == "qr" and x.shape[-2] > x.shape[-1]:
            self._write_q_factor_(torch.add(x, direction, alpha=float(length), out=self.scratch))
        else:
            self._write_q_factor_(manifold._curve(x, manifold._bounded(direction * length)))
        # The sign is wrong only if the weight was overwritten. On a GPU, this check would double a step's
        # time.
        if self.keeps_sign and reads_are_free(x):
            x[..., -1:].mul_(orientation(x))
        if before is not None:  # QR turns the basis a little, and momentum must turn with it
            turn = product(before.mH, x)
            for vector in carried:
                vector.copy_(product(vector, turn))

    def project(self, u: Tensor) -> Tensor:
        return self.project_(u.clone())

    def retract(self, direction: Tensor, length: float) -> Tensor:
        self.at(self.x.clone()).retract_(direction, length)
        return self.x

    def weingarten(self, u: Tensor, euclidean: Tensor) -> Tensor:
        """−u·sym(xᴴ∇), up to a normal part (Boumal, 2023, sections 7.3 and 9.7)."""
        return -(u @ sym(self.x.mH @ euclidean))

    def _write_q_factor_(self, y: Tensor) -> None:
        gram = gram_of(y)
        inverse, failed = inverse_cholesky_factor(gram)
        # Rounding moves yᴴy's entry (i, j) by about ε‖yᵢ‖‖yⱼ‖, and so QᴴQ's (j, j) by ε Σᵢ ‖yᵢ‖² |R⁻¹|ᵢⱼ².
        amplification = gram.diagonal(dim1=-2, dim2=-1).real.unsqueeze(-2) @ inverse.abs().square()
        if amplification.max().item() <= MOST_AMPLIFICATION and not failed.any():
            add_product_(self.x, y, inverse, beta=0)
        else:
            self.x.copy_(q_factor(y))


class BlockedQR(CholeskyQR):
    """Gram–Schmidt by blocks of columns, with Cholesky QR within each. It saves up to half the products."""

    def _write_q_factor_(self, y: Tensor) -> None:
        room, width = _NEAR_IDENTITY**2, min(BLOCK, (y.shape[1] + 1) // 2)
        for start in range(0, y.shape[1], width):
            done, block = self.x[:, :start], y[:, start : start + width]
            if start:
                overlap = product(done.mH, block)
                room -= torch.linalg.vector_norm(overlap).item() ** 2
                block = add_product_(block.clone(), done, overlap, alpha=-1)
            gram = gram_of(block)
            if not (room > 0 and torch.dist(gram, identity_like(gram)).item() < _NEAR_IDENTITY):
                return super()._write_q_factor_(y)
            add_product_(self.x[:, start : start + width], block, inverse_cholesky_factor(gram)[0], beta=0)
