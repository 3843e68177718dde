"""Matrix factorizations that the manifolds share. All are batched over leading dimensions."""

import numpy as np
import torch
from scipy.linalg import get_lapack_funcs
from torch import Tensor
from torch.autograd import forward_ad

# Cholesky QR is kept while it amplifies rounding errors by no more than this.
_MOST_AMPLIFICATION = 8.0
# BLAS may add up a long, thin product term by term, and so lose digits.
_LONGEST_SUM = 8192
_SMALL = 48
_LAPACK = {
    np.dtype(kind).itemsize: get_lapack_funcs(("potrf", "trtri", "lange"), dtype=kind) for kind in "fd"
}


def sym(a: Tensor) -> Tensor:
    return (a + a.mT) / 2


def identity_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def add_product_(target: Tensor, left: Tensor, right: Tensor, *, alpha: float = 1.0) -> Tensor:
    """target += alpha · left @ right, with no temporary where BLAS can accumulate."""
    if target.dim() == 2:
        return target.addmm_(left, right, alpha=alpha)
    return target.add_(left @ right, alpha=alpha)


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, for equal batch shapes, by the shortest way to BLAS."""
    return torch.mm(left, right) if left.dim() == 2 else left @ right


def gram_of(y: Tensor) -> Tensor:
    if y.shape[-2] <= _LONGEST_SUM:
        return product(y.mT, y)
    return torch.stack([rows.mT @ rows for rows in y.split(_LONGEST_SUM, -2)]).sum(0)


def inverse_r_factor(y: Tensor) -> Tensor | None:
    """R⁻¹ of y = QR, from the Cholesky factor of yᵀy; None where y R⁻¹ would not be orthonormal enough."""
    gram = gram_of(y)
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
    plain = type(a) is Tensor and a.is_cpu and not _is_differentiated(a)
    return plain and a.dim() == 2 and a.shape[0] <= _SMALL and not torch._C._are_functorch_transforms_active()


def _small_inverse_factor(gram: np.ndarray) -> Tensor | None:
    """`inverse_r_factor` by LAPACK directly: at this size, torch's calls cost more than their arithmetic."""
    factorize, invert, norm = _LAPACK[gram.itemsize]
    r, failed = factorize(gram)
    inverse, _ = invert(r, overwrite_c=True)
    column = norm("1", inverse)
    safe = not failed and norm("M", gram.T) * column * column <= _MOST_AMPLIFICATION  # an upper bound on it
    return torch.from_numpy(inverse) if safe else None


def householder_q(y: Tensor) -> Tensor:
    """The Q of y = QR with R's diagonal positive, accurate for any y."""
    q, r = torch.linalg.qr(y)
    return torch.where(r.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) < 0, -q, q)


def q_factor(y: Tensor) -> Tensor:
    """The Q of y = QR with R's diagonal positive, from matrix products where that is accurate."""
    inverse = inverse_r_factor(y)
    return householder_q(y) if inverse is None else y @ inverse


def polar_factor(y: Tensor) -> Tensor:
    """The matrix with orthonormal columns nearest to y: UVᵀ of y = USVᵀ.

    The SVD's own derivative divides by sᵢ² − sⱼ², which is zero at every orthonormal matrix.
    So the SVD is a constant here, and derivatives flow through corrections that are zero in value.
    """
    finite = y.isfinite().all(dim=(-2, -1), keepdim=True)
    u, s, vh = torch.linalg.svd(torch.where(finite, y.detach(), 0), full_matrices=False)
    polar = torch.where(finite, u @ vh, torch.nan)
    if not _is_differentiated(y):
        return polar
    limits = torch.finfo(s.dtype)
    s = torch.maximum(s, limits.eps * s[..., :1]).clamp_min(limits.tiny**0.5).unsqueeze(-2)
    q, turned = u, y @ vh.mT
    for _ in range(2):  # Newton steps towards y = qH with H symmetric: each makes one more derivative exact
        inside = q.mT @ turned
        step = q @ ((inside - inside.mT) / (s + s.mT))
        if u.shape[-2] > u.shape[-1]:
            step = step + (turned - q @ inside) / s
        q = q + (step - step.detach())
        q = 1.5 * q - 0.5 * q @ (q.mT @ q)
    return polar + (q - q.detach()) @ vh


def _is_differentiated(a: Tensor) -> bool:
    return (a.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0
