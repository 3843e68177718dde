"""The factor Q of y = QR, where R's diagonal is positive.

Cholesky QR gives it as yR⁻¹, with R = chol(yᴴy).
"""

import numpy as np
import torch
from torch import Tensor

from quotorch._device import products_are_exact, reads_are_free
from quotorch._precision import widest
from quotorch.manifolds import _small
from quotorch.manifolds._linalg import gram_of, identity_like, inverse_cholesky_factor

# Cholesky QR is kept while it amplifies rounding errors by no more than this.
_MOST_AMPLIFICATION = 8.0
_BLOCK = 128  # columns in a block. Narrower products run below BLAS's full speed.


def householder_q(y: Tensor) -> Tensor:
    """Q by Householder QR, which is slow, but accurate for any y."""
    q, r = torch.linalg.qr(y)
    return torch.where(r.diagonal(dim1=-2, dim2=-1).real.unsqueeze(-2) < 0, -q, q)  # R's diagonal is real


def q_factor(y: Tensor) -> Tensor:
    """Q by Cholesky QR where that is accurate, or else by Householder QR. It is differentiable."""
    inverse = _inverse_r_factor(gram_of(y))
    return householder_q(y) if inverse is None else y @ inverse


def write_q_factor_(target: Tensor, y: Tensor) -> None:
    """Write Q into `target`, for an optimizer's step.

    It reads no value on a device where that would stall.
    """
    if not reads_are_free(y):
        target.copy_(_q_without_branches(y))
        return
    if not products_are_exact(y):
        target.copy_(q_factor(widest(y)))
        return
    blocked = y.dim() == 2 and y.shape[1] >= 2 * _BLOCK
    inverse = _inverse_r_factor(_gram_by_blocks(y) if blocked else gram_of(y))
    if inverse is None:
        target.copy_(householder_q(y))
    elif blocked:  # R⁻¹ is triangular, so a block of Q needs only the columns of y up to its own
        for start in range(0, y.shape[1], _BLOCK):
            stop = start + _BLOCK
            target[:, start:stop].addmm_(y[:, :stop], inverse[:stop, start:stop], beta=0)
    elif y.dim() == 2:
        target.addmm_(y, inverse, beta=0)
    else:
        target.copy_(y @ inverse)


def _gram_by_blocks(y: Tensor) -> Tensor:
    """yᴴy with about half the work: it is Hermitian, so only the upper blocks are computed."""
    gram = y.new_empty(y.shape[1], y.shape[1])
    for start in range(0, y.shape[1], _BLOCK):
        stop = start + _BLOCK
        gram[start:stop, start:].addmm_(y[:, start:stop].mH, y[:, start:], beta=0)
        gram[stop:, start:stop] = gram[start:stop, stop:].mH
    return gram


def _q_without_branches(y: Tensor) -> Tensor:
    """Cholesky QR that never reads a value, and so cannot check its own accuracy.

    It runs in float64, which TF32 doesn't affect, and whose spare digits make the check needless. A small
    shift of the diagonal keeps the factorization from failing. A y that is float64 already has no spare
    digits, so it gets a second pass, on the well-conditioned result of the first.
    """
    q = widest(y)
    for shifted in (True, False) if y.dtype == q.dtype else (True,):
        gram = gram_of(q)
        identity = identity_like(gram)
        if shifted:
            gram = torch.addcmul(gram, gram, identity, value=4 * gram.shape[-1] * 2.0**-52)
        q = q @ inverse_cholesky_factor(gram, identity)[0]
    return q


def _inverse_r_factor(gram: Tensor) -> Tensor | None:
    """R⁻¹, or None where yR⁻¹ would not be orthonormal enough."""
    if _small.is_small_host_matrix(gram) and (inverse := _small_inverse_factor(gram.numpy())) is not None:
        return inverse
    identity = identity_like(gram)
    inverse, failed = inverse_cholesky_factor(gram, identity)
    if torch.dist(gram, identity).item() < 0.75:  # most steps: every eigenvalue is within 0.75 of 1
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
