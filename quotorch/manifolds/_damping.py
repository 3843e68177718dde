"""The preconditioned gradient ∇G⁻¹, damped so that it stays bounded as L loses rank.

Here G = LᵀL, and ∇ is the Euclidean gradient. The damped gradient is ∇(G + ηI)⁻¹, where η = ‖∇G^(−1/2)‖ is
the undamped gradient's length in the metric (Zhang, Fattahi and Zhang, 2021). It commutes with O(p), its norm
is at most √η/2, and η vanishes at a solution of full rank.

Rounding hides G's smallest eigenvalues. So G is shifted by a few ε·‖G‖ when η is computed, and η is never
less than that shift.
"""

import numpy as np
import torch
from torch import Tensor

from quotorch._device import may_check_results
from quotorch._precision import widest
from quotorch.manifolds import _small
from quotorch.manifolds._linalg import gram_of, identity_like, inverse_cholesky_factor, product, times
from quotorch.manifolds._unchecked import exact_gram, exact_product


def damped_gradient(x: Tensor, euclidean: Tensor) -> Tensor:
    if not may_check_results(x):
        return _unchecked_damped_gradient(x, euclidean)
    gram, floor = gram_of(x), _floor(x.dtype, torch.float64)
    if _small.is_small_host_matrix(gram):
        inverse = _small_damped_inverse(gram.numpy(), euclidean, floor)
        if inverse is not None:
            return times(euclidean, inverse)
    else:
        inverse, failed, damping = _damped_inverse(gram, euclidean, floor)
        if not failed.any() and damping.max().item() < np.inf:
            return times(euclidean, inverse)
    wide = widest(euclidean)  # in the widest dtype no factorization fails
    inverse, _, _ = _damped_inverse(gram_of(widest(x)), wide, _floor(x.dtype, wide.dtype))
    return times(wide, inverse).to(x.dtype)


def _unchecked_damped_gradient(x: Tensor, euclidean: Tensor) -> Tensor:
    """For a GPU. With no wider dtype to fall back on, it scales its input and shifts G by more."""
    limits = torch.finfo(x.dtype)
    size, slope = (a.abs().amax((-2, -1), keepdim=True).clamp_min(limits.tiny**0.25) for a in (x, euclidean))
    gram, euclidean = exact_gram(x / size), euclidean / slope
    identity, least = identity_like(gram), _norm(gram).clamp_min(limits.eps) * (16 * limits.eps)

    def inverse_root(shift: Tensor) -> Tensor:
        root, failed = inverse_cholesky_factor(torch.addcmul(gram, shift, identity), identity)
        return torch.where(failed[..., None, None] == 0, root, identity * (_norm(gram) + shift).rsqrt())

    scale = slope / size / size
    damping = _norm(exact_product(euclidean, inverse_root(least))) * (scale / size)
    root = inverse_root(torch.maximum(damping, least).clamp_max(limits.max**0.5))
    return exact_product(euclidean, exact_product(root, root.mT)) * scale


def _floor(stored: torch.dtype, wide: torch.dtype) -> float:
    """The least shift of G, as a share of ‖G‖."""
    return max(4 * torch.finfo(stored).eps, 256 * torch.finfo(wide).eps)


def _damped_inverse(gram: Tensor, euclidean: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]:
    """(G + ηI)⁻¹, the first factorization's error code, and η."""
    identity = identity_like(gram)
    least = _norm(gram).mul_(floor).clamp_min_(torch.finfo(gram.dtype).tiny ** 0.5)
    root, failed = inverse_cholesky_factor(torch.addcmul(gram, least, identity), identity)
    damping = torch.maximum(_norm(product(euclidean, root)), least)
    root, _ = inverse_cholesky_factor(torch.addcmul(gram, damping, identity), identity)
    return product(root, root.mT), failed, damping


def _small_damped_inverse(gram: np.ndarray, euclidean: Tensor, floor: float) -> Tensor | None:
    """(G + ηI)⁻¹ by direct LAPACK calls, or None if the dtype's range or precision is too small for it."""
    identity = _small.identity(len(gram), gram.dtype)
    least = floor * _small.norm("F", gram.T)
    root = _small.inverse_cholesky_factor(gram + least * identity) if 1e-15 < least < 1e15 else None
    if root is None:
        return None
    damping = max(torch.linalg.vector_norm(torch.mm(euclidean, torch.from_numpy(root))).item(), least)
    root = _small.inverse_cholesky_factor(gram + damping * identity) if damping < 1e15 else None
    if root is None:
        return None
    half = torch.from_numpy(root)
    return torch.mm(half, half.T)


def _norm(a: Tensor) -> Tensor:
    return torch.linalg.vector_norm(a, dim=(-2, -1), keepdim=True)
