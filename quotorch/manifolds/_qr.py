"""The Q of y = QR, with R's diagonal positive, as R = chol(yᵀy) and Q = yR⁻¹."""

import numpy as np
import torch
from scipy.linalg import get_lapack_funcs
from torch import Tensor

from quotorch._device import products_are_exact, reads_are_free
from quotorch.manifolds._linalg import gram_of, identity_like, is_differentiated

# Cholesky QR is kept while it amplifies rounding errors by no more than this.
_MOST_AMPLIFICATION = 8.0
_SMALL = 48
_BLOCK = 128  # narrower products run below BLAS's full speed
_LAPACK = {
    np.dtype(kind).itemsize: get_lapack_funcs(("potrf", "trtri", "lange"), dtype=kind) for kind in "fd"
}


def householder_q(y: Tensor) -> Tensor:
    """Slow, and accurate for any y."""
    q, r = torch.linalg.qr(y)
    return torch.where(r.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) < 0, -q, q)


def q_factor(y: Tensor) -> Tensor:
    """Differentiable, and from matrix products where that is accurate."""
    inverse = _inverse_r_factor(gram_of(y))
    return householder_q(y) if inverse is None else y @ inverse


def write_q_factor_(target: Tensor, y: Tensor) -> None:
    """The same for an optimizer's step: in place, and with no read of a value where that would stall."""
    if not reads_are_free(y):
        target.copy_(_q_without_branches(y))
        return
    if not products_are_exact(y):
        target.copy_(q_factor(y.double()))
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
    """yᵀy is symmetric: multiply the blocks from the diagonal on, and mirror them."""
    gram = y.new_empty(y.shape[1], y.shape[1])
    for start in range(0, y.shape[1], _BLOCK):
        stop = start + _BLOCK
        gram[start:stop, start:].addmm_(y[:, start:stop].T, y[:, start:], beta=0)
        gram[stop:, start:stop] = gram[start:stop, stop:].T
    return gram


def _q_without_branches(y: Tensor) -> Tensor:
    """In float64, which TF32 doesn't touch, and whose spare digits stand in for the check of accuracy.

    The shift keeps the factorization from failing. A float64 y has no spare digits, so it gets a
    second pass, from which on it is well-conditioned.
    """
    q = y.double()
    for shifted in (True, False) if y.dtype == torch.float64 else (True,):
        gram = gram_of(q)
        identity = identity_like(gram)
        if shifted:
            gram = torch.addcmul(gram, gram, identity, value=4 * gram.shape[-1] * 2.0**-52)
        r = torch.linalg.cholesky_ex(gram, upper=True).L
        q = q @ torch.linalg.solve_triangular(r, identity, upper=True, left=False)
    return q


def _inverse_r_factor(gram: Tensor) -> Tensor | None:
    """R⁻¹, or None where yR⁻¹ would not be orthonormal enough."""
    if _is_small_host_matrix(gram) and (inverse := _small_inverse_factor(gram.numpy())) is not None:
        return inverse
    identity = identity_like(gram)
    r, failed = torch.linalg.cholesky_ex(gram, upper=True)
    inverse = torch.linalg.solve_triangular(r, identity, upper=True, left=False)
    if torch.dist(gram, identity).item() < 0.75:  # most steps: every eigenvalue is within 0.75 of 1
        return inverse
    # Rounding moves yᵀy's entry (i, j) by about ε‖yᵢ‖‖yⱼ‖, and so QᵀQ's (j, j) by ε Σᵢ ‖yᵢ‖² (R⁻¹)ᵢⱼ².
    amplification = gram.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) @ (inverse * inverse)
    safe = amplification.max().item() <= _MOST_AMPLIFICATION and not failed.any()
    return inverse if safe else None


def _is_small_host_matrix(a: Tensor) -> bool:
    if a.dim() != 2 or a.shape[0] > _SMALL or type(a) is not Tensor or not a.is_cpu:
        return False
    return not (is_differentiated(a) or torch._C._are_functorch_transforms_active())


def _small_inverse_factor(gram: np.ndarray) -> Tensor | None:
    """By LAPACK directly: at this size, torch's calls cost more than their arithmetic."""
    factorize, invert, norm = _LAPACK[gram.itemsize]
    r, failed = factorize(gram)
    inverse, _ = invert(r, overwrite_c=True)
    column = norm("1", inverse)
    safe = not failed and norm("M", gram.T) * column * column <= _MOST_AMPLIFICATION  # an upper bound on it
    return torch.from_numpy(inverse) if safe else None
