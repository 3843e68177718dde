"""The quotient's projection on a GPU, where an eigendecomposition would wait: a fixed sequence of products.

They are in float64. G is damped by adding ε^1.5·‖G‖ to its diagonal. That is less than the formula's floor of
ε, because a shift changes every eigenvalue, and a floor only the smallest.
"""

import torch
from torch import Tensor

from quotorch._geometry.steps import QuotientStep
from quotorch._torch.products import add_product_, gram_of
from quotorch.manifolds._linalg import identity_like, inverse_cholesky_factor

_DOUBLINGS = 20  # enough for A's condition number to reach 10¹⁰. Weaker directions are damped.


class DoublingProjection(QuotientStep):
    def project_(self, u: Tensor) -> Tensor:
        x, exponent, limits = self.x.double(), self.manifold._exponent, torch.finfo(u.dtype)
        gram = gram_of(x)
        scale = torch.linalg.matrix_norm(gram, keepdim=True).clamp_min(limits.tiny**0.5)
        gram = gram / scale + max(limits.eps**1.5, 2.0**-50) * identity_like(gram)
        inverse, overlap = _inverse(gram), x.mT @ u.double() / scale
        if exponent == 1:  # 2GΛG = GBᵀ − BG
            turn = -inverse @ overlap
        else:  # AΛ + ΛA = Cᵀ − C, with A = G and C = B, or with A = G² and C = GB
            a, c = (gram, overlap) if exponent == 0 else (gram @ gram, gram @ overlap)
            least = 1 / torch.linalg.matrix_norm(inverse, keepdim=True)
            shift = (least.sqrt() if exponent == 0 else least).clamp_min(2.0 ** (4 - _DOUBLINGS))
            turn = _lyapunov(a, c.mT - c, shift)
        return add_product_(u, self.x, ((turn - turn.mT) / 2).to(u.dtype))


def _lyapunov(a: Tensor, right: Tensor, shift: Tensor) -> Tensor:
    """Solve AΛ + ΛA = right by Smith's sum Λ = 2μ Σₖ Tᵏ K·right·K Tᵏ.

    Here μ is the shift, K = (A + μ)⁻¹ and T = I − 2μK. Each pass doubles the number of terms. The sum
    converges fastest when μ is in the middle of A's eigenvalues, on a log scale.
    """
    k = _inverse(a + shift * identity_like(a))
    turn, total = identity_like(a) - 2 * shift * k, 2 * shift * k @ right @ k
    for _ in range(_DOUBLINGS):
        total, turn = total + turn @ total @ turn, turn @ turn
    return total


def _inverse(positive: Tensor) -> Tensor:
    half, _ = inverse_cholesky_factor(positive)
    return half @ half.mT
