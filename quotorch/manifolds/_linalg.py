"""Matrix operations that the manifolds share. All are batched over leading dimensions."""

import torch
from torch import Tensor

from quotorch._torch.devices import reads_are_free
from quotorch._torch.internals import forward_mode_is_active


def sym(a: Tensor) -> Tensor:
    return a.lerp(a.mH, 0.5)


def identity_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def shortened(u: Tensor, most: float) -> Tensor:
    """Each matrix, cut to this norm."""
    return u * (most / torch.linalg.vector_norm(u, dim=(-2, -1), keepdim=True).clamp_min(most))


def q_factor(y: Tensor) -> Tensor:
    """The Q of y = QR, where R's diagonal is positive."""
    q, r = torch.linalg.qr(y)
    return torch.where(r.diagonal(dim1=-2, dim2=-1).real.unsqueeze(-2) < 0, -q, q)  # R's diagonal is real


def inverse_cholesky_factor(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The R⁻¹ of gram = RᴴR, and a code that is zero where the factorization succeeded."""
    r, failed = torch.linalg.cholesky_ex(gram, upper=True)
    return torch.linalg.solve_triangular(r, identity_like(gram), upper=True, left=False), failed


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


def polar_without_waiting(y: Tensor) -> Tensor:
    """`polar_factor` for a GPU, whose SVD waits for the host. Autograd still gets the SVD.

    It takes the six or seven steps of the QR-based, dynamically weighted Halley iteration that carry any
    singular value above ε² to 1 (Nakatsukasa, Bai and Gygi, 2010).
    """
    if reads_are_free(y) or is_differentiated(y):
        return polar_factor(y)
    limits, rows = torch.finfo(y.dtype), y.shape[-2]
    x = y / torch.linalg.vector_norm(y, dim=(-2, -1), keepdim=True).clamp_min(limits.tiny)
    identity, least = identity_like(x).expand(*x.shape[:-2], -1, -1), limits.eps**2
    while least < 1 - 4 * limits.eps:
        d = (4 * (1 - least**2) / least**4) ** (1 / 3)
        a = (1 + d) ** 0.5 + (2 - d + 2 * (2 - least**2) / (least**2 * (1 + d) ** 0.5)) ** 0.5
        b, c = (a - 1) ** 2 / 4, (a - 1) * (a + 3) / 4
        q = torch.linalg.qr(torch.cat([c**0.5 * x, identity], -2)).Q
        x = b / c * x + (a - b / c) / c**0.5 * (q[..., :rows, :] @ q[..., rows:, :].mH)
        least *= (a + b * least**2) / (1 + c * least**2)
    return x


def is_differentiated(a: Tensor) -> bool:
    return (a.requires_grad and torch.is_grad_enabled()) or forward_mode_is_active()
