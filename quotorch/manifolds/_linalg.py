"""Matrix operations that the manifolds share. All are batched over leading dimensions."""

import torch
from torch import Tensor

from quotorch._products import convolved, convolving_pays
from quotorch._torch_internals import forward_mode_is_active

# BLAS may add up a long, thin product term by term, and so lose digits. Longer sums are split into parts.
_LONGEST_SUM = 8192


def sym(a: Tensor) -> Tensor:
    return (a + a.mH) / 2


def identity_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def add_product_(target: Tensor, left: Tensor, right: Tensor, *, alpha: float = 1.0) -> Tensor:
    """target += alpha · left @ right, with no temporary where BLAS can accumulate."""
    if target.dim() == 2 and not convolving_pays(left, right):
        return target.addmm_(left, right, alpha=alpha)
    return target.add_(product(left, right), alpha=alpha)


def write_product_(target: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if target.dim() == 2 and not convolving_pays(left, right):
        return target.addmm_(left, right, beta=0)
    return target.copy_(product(left, right))


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, for equal batch shapes. `mm` has less overhead than `@`."""
    if left.dim() != 2:
        return left @ right
    return convolved(left, right) if convolving_pays(left, right) else torch.mm(left, right)


def times(u: Tensor, square: Tensor) -> Tensor:
    """u @ square, with the result in u's memory layout.

    Layers store their weights transposed, and operations on mixed layouts are slow.
    """
    return product(square.mT, u.mT).mT if u.stride(-2) == 1 else product(u, square)


def gram_of(y: Tensor) -> Tensor:
    if y.shape[-2] <= _LONGEST_SUM:
        return product(y.mH, y)
    return torch.stack([rows.mH @ rows for rows in y.split(_LONGEST_SUM, -2)]).sum(0)


def inverse_cholesky_factor(gram: Tensor, identity: Tensor) -> tuple[Tensor, Tensor]:
    """The R⁻¹ of gram = RᴴR, and a code that is zero where the factorization succeeded."""
    r, failed = torch.linalg.cholesky_ex(gram, upper=True)
    return torch.linalg.solve_triangular(r, identity, upper=True, left=False), failed


def determinant_sign(a: Tensor) -> Tensor:
    return torch.stack(list(map(determinant_sign, a))) if _may_hang(a) else torch.linalg.slogdet(a).sign


def inverse_of(a: Tensor) -> Tensor:
    return torch.stack(list(map(inverse_of, a))) if _may_hang(a) else torch.linalg.inv_ex(a).inverse


def _may_hang(a: Tensor) -> bool:
    """After torch.set_num_threads, MKL's LU can hang on a batch of matrices with more than about 150 rows."""
    return a.is_cpu and a.dim() > 2 and a.shape[-1] > 128


def angles(sines: Tensor, cosines: Tensor) -> Tensor:
    """The angles whose sines and cosines are the singular values of the two matrices.

    Both are needed: sines lose digits near a right angle, and cosines near zero.
    """
    return torch.atan2(torch.linalg.svdvals(sines).flip(-1), torch.linalg.svdvals(cosines))


def polar_factor(y: Tensor, *, rotation: bool = False) -> Tensor:
    """The matrix with orthonormal columns that is nearest to y. With the SVD y = USVᴴ, it is UVᴴ.

    With `rotation`, it is the nearest such matrix of determinant +1: if UVᵀ is a reflection, the singular
    vector of the smallest singular value changes sign.

    The SVD's own derivative divides by sᵢ² − sⱼ², which is zero at every orthonormal matrix. So autograd
    treats the SVD as a constant here, and derivatives flow through corrections whose value is zero.
    """
    finite = y.isfinite().all(dim=(-2, -1), keepdim=True)
    u, s, vh = torch.linalg.svd(torch.where(finite, y.detach(), 0), full_matrices=False)
    if rotation:
        signs = torch.cat([torch.ones_like(s[..., 1:]), determinant_sign(u @ vh).unsqueeze(-1)], -1)
        u = u * signs.unsqueeze(-2)
    polar = torch.where(finite, u @ vh, torch.nan)
    if not is_differentiated(y):
        return polar
    limits = torch.finfo(s.dtype)
    s = torch.maximum(s, limits.eps * s[..., :1]).clamp_min(limits.tiny**0.5).unsqueeze(-2)
    if rotation:
        s = s * signs.unsqueeze(-2)
    sums = s + s.mT
    # Where two rotations are equally near, there is no derivative.
    sums = torch.where(sums == 0, torch.inf, sums)
    q, turned = u, y @ vh.mH
    # Newton steps towards y = qH with H Hermitian. Each makes the derivatives exact to one more order.
    for _ in range(2):
        inside = q.mH @ turned
        step = q @ ((inside - inside.mH) / sums)
        if u.shape[-2] > u.shape[-1]:
            step = step + (turned - q @ inside) / s
        q = q + (step - step.detach())
        q = 1.5 * q - 0.5 * q @ (q.mH @ q)
    return polar + (q - q.detach()) @ vh


def is_differentiated(a: Tensor) -> bool:
    return (a.requires_grad and torch.is_grad_enabled()) or forward_mode_is_active()
