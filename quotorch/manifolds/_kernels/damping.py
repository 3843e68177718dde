"""The quotient's damped gradient ∇(G + ηI)⁻¹ by two Cholesky factors, in x's dtype and with no branch.

Rounding hides G's smallest eigenvalues. So G is shifted by 4ε·tr G when η = ‖∇G^(−1/2)‖ is computed, and η is
never less than that shift.
"""

import torch
from torch import Tensor

from quotorch._geometry.steps import QuotientStep
from quotorch._torch.products import gram_of, product
from quotorch.manifolds._linalg import identity_like, inverse_cholesky_factor


class CholeskyDamping(QuotientStep):
    def _damped(self, euclidean: Tensor) -> Tensor:
        gram, limits = gram_of(self.x), torch.finfo(self.x.dtype)
        least = (_trace(gram) * (4 * limits.eps)).clamp_min_(limits.tiny**0.5)
        whitened = product(euclidean, self._inverse_root(gram, least))
        largest = torch.maximum(whitened.amax((-2, -1), keepdim=True), -whitened.amin((-2, -1), keepdim=True))
        largest = largest.clamp_min_(limits.tiny)  # divided by this, no square overflows
        damping = torch.linalg.vector_norm(whitened.div_(largest), dim=(-2, -1), keepdim=True) * largest
        root = self._inverse_root(gram, torch.fmax(damping, least).clamp_max_(limits.max / 2))
        return product(euclidean, product(root, root.mT))

    def _inverse_root(self, gram: Tensor, shift: Tensor) -> Tensor:
        """The R⁻¹ of G + shift·I = RᵀR. If that fails, a multiple of I that is no larger."""
        identity = identity_like(gram)
        root, failed = inverse_cholesky_factor(torch.addcmul(gram, shift, identity))
        return torch.where(failed[..., None, None] == 0, root, identity * (_trace(gram) + shift).rsqrt())


def _trace(gram: Tensor) -> Tensor:
    return gram.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
