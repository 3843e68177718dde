"""The quotient's damped gradient ∇(G + ηI)⁻¹ by two Cholesky factors, in x's dtype and with no branch.

Rounding hides G's smallest eigenvalues. So G is shifted by 4ε·tr G when η = ‖∇G^(−1/2)‖ is computed, and η is
never less than that shift.
"""

import torch
from torch import Tensor

from quotorch._geometry.steps import QuotientStep
from quotorch._torch.products import gram_of, product
from quotorch.manifolds._linalg import inverse_cholesky_factor


class CholeskyDamping(QuotientStep):
    def _damped(self, euclidean: Tensor) -> Tensor:
        gram, limits = gram_of(self.x), torch.finfo(self.x.dtype)
        trace = gram.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
        least = (trace * (4 * limits.eps)).clamp_min_(limits.tiny**0.5)
        unit = least / limits.tiny**0.25  # measured in this, the squares in η neither overflow nor vanish
        root, failed = _inverse_root(gram, least)
        whitened = product(euclidean, root.div_(unit[..., None]))
        damping = torch.linalg.vector_norm(whitened, dim=(-2, -1))[..., None] * unit
        # A shift as large as the trace makes any G definite. A step that fails all the same is zero.
        damping = torch.where(failed[..., None] == 0, damping, trace)
        root, failed = _inverse_root(gram, torch.fmax(damping, least).clamp_max_(limits.max / 2))
        return product(euclidean, torch.where(failed[..., None, None] == 0, product(root, root.mT), 0))


def _inverse_root(gram: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    shifted = gram.clone()
    shifted.diagonal(dim1=-2, dim2=-1).add_(shift)
    return inverse_cholesky_factor(shifted)
