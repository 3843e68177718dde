"""The factor Q of y = QR, where R's diagonal is positive.

Cholesky QR gives it as yR⁻¹, with R = chol(yᴴy).
"""

import numpy as np
import torch
from torch import Tensor

from quotorch.manifolds import _small
from quotorch.manifolds._linalg import (
    add_product_,
    gram_of,
    identity_like,
    inverse_cholesky_factor,
    product,
    write_product_,
)

# Cholesky QR is kept while it amplifies rounding errors by no more than this.
_MOST_AMPLIFICATION = 8.0
_NEAR_IDENTITY = 0.75  # it is safe if every eigenvalue of yᴴy is within this of 1
_BLOCK = 128  # columns in a block, at most. Narrower products run below BLAS's full speed.
_LEAST_WORK = 2**24  # n·p², below which blocks cost more calls than they save


def householder_q(y: Tensor) -> Tensor:
    """Q by Householder QR, which is slow, but accurate for any y."""
    q, r = torch.linalg.qr(y)
    return torch.where(r.diagonal(dim1=-2, dim2=-1).real.unsqueeze(-2) < 0, -q, q)  # R's diagonal is real


def q_factor(y: Tensor) -> Tensor:
    """Q by Cholesky QR where that is accurate, or else by Householder QR. It is differentiable."""
    inverse = _inverse_r_factor(gram_of(y))
    return householder_q(y) if inverse is None else y @ inverse


def write_q_factor_(target: Tensor, y: Tensor) -> None:
    """Write Q into `target`, for an optimizer's step on the CPU."""
    is_large = y.shape[-1] >= _BLOCK and y.dim() == 2 and y.numel() * y.shape[1] >= _LEAST_WORK
    if is_large and _wrote_by_blocks(target, y):
        return
    inverse = _inverse_r_factor(gram_of(y))
    if inverse is None:
        target.copy_(householder_q(y))
    else:
        write_product_(target, y, inverse)


def _wrote_by_blocks(target: Tensor, y: Tensor) -> bool:
    """Gram–Schmidt by blocks of columns, with Cholesky QR within each.

    It saves up to half the products, and factorizes nothing large. It gives up, and leaves `target`
    spoilt, once yᴴy proves too far from I for it to be accurate.
    """
    room, width = _NEAR_IDENTITY**2, min(_BLOCK, (y.shape[1] + 1) // 2)
    for start in range(0, y.shape[1], width):
        done, block = target[:, :start], y[:, start : start + width]
        if start:
            overlap = product(done.mH, block)
            room -= torch.linalg.vector_norm(overlap).item() ** 2
            block = add_product_(block.clone(), done, overlap, alpha=-1)
        gram = gram_of(block)
        identity = identity_like(gram)
        if not (room > 0 and torch.dist(gram, identity).item() < _NEAR_IDENTITY):
            return False
        write_product_(target[:, start : start + width], block, inverse_cholesky_factor(gram, identity)[0])
    return True


def _inverse_r_factor(gram: Tensor) -> Tensor | None:
    """R⁻¹, or None where yR⁻¹ would not be orthonormal enough."""
    if _small.is_small_host_matrix(gram) and (inverse := _small_inverse_factor(gram.numpy())) is not None:
        return inverse
    identity = identity_like(gram)
    inverse, failed = inverse_cholesky_factor(gram, identity)
    if torch.dist(gram, identity).item() < _NEAR_IDENTITY:  # most steps
        return inverse
    # Rounding moves yᵀy's entry (i, j) by about ε‖yᵢ‖‖yⱼ‖, and so QᵀQ's (j, j) by ε Σᵢ ‖yᵢ‖² (R⁻¹)ᵢⱼ².
    amplification = gram.diagonal(dim1=-2, dim2=-1).real.unsqueeze(-2) @ inverse.abs().square()
    safe = amplification.max().item() <= _MOST_AMPLIFICATION and not failed.any()
    return inverse if safe else None


def _small_inverse_factor(gram: np.ndarray) -> Tensor | None:
    inverse = _small.inverse_cholesky_factor(gram)
    if inverse is None:
        return None
    column = _small.norm("1", inverse)
    safe = _small.norm("M", gram.T) * column * column <= _MOST_AMPLIFICATION  # a bound on the amplification
    return torch.from_numpy(inverse) if safe else None
