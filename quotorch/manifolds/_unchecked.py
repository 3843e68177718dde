"""The arithmetic of a step on a GPU: in the point's own precision, and without ever reading a value.

Consumer cards are 64 times slower in float64, Apple's have none, and a read waits for all queued work. So
nothing here can check its accuracy and try again. It bounds its input instead.
"""

import torch
from torch import Tensor

from quotorch._device import products_are_exact
from quotorch.manifolds._linalg import gram_of, identity_like, inverse_cholesky_factor, product


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right to about float32's precision, even where products round their inputs to TF32 or bfloat16.

    Each factor is split into a head, which that rounding leaves as it is, and a small tail.
    """
    if products_are_exact(left):
        return product(left, right)
    left_head, right_head = _head(left), _head(right)
    tails = product(left - left_head, right) + product(left_head, right - right_head)
    return product(left_head, right_head) + tails


def exact_gram(y: Tensor) -> Tensor:
    if products_are_exact(y):
        return gram_of(y)
    head = _head(y)
    cross = product((y + head).mH, y - head)
    return gram_of(head) + (cross + cross.mH) / 2


def _head(a: Tensor) -> Tensor:
    """`a` rounded to bfloat16's 8 bits. A compiler would drop a conversion there and back."""
    if a.is_complex():
        return torch.complex(_head(a.real), _head(a.resolve_conj().imag))
    return ((a.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)


def shortened(step: Tensor) -> Tensor:
    """The step, cut to a norm of ε^(−1/3), which is 203 in float32.

    That bounds the condition number of U + step. So long a step already turns U by nearly a right angle.
    """
    norm = torch.linalg.vector_norm(step, dim=(-2, -1), keepdim=True)
    return step * (torch.finfo(step.dtype).eps ** (-1 / 3) / norm).clamp_max(1)


def unchecked_q_factor(y: Tensor) -> Tensor:
    """Cholesky QR twice over: the first pass makes y well-conditioned, and the second orthonormal.

    The first pass's shift keeps it from failing on a weight that was overwritten. A pass that fails all the
    same changes nothing.
    """
    for shift in (8 * torch.finfo(y.dtype).eps * y.shape[-1] ** 0.5, 0.0):
        gram = exact_gram(y)
        identity = identity_like(gram)
        inverse, failed = inverse_cholesky_factor(gram * (1 + shift * identity) if shift else gram, identity)
        correction = torch.where(failed[..., None, None] == 0, inverse - identity, 0)
        # The second correction is so small that the rounding of its product doesn't matter.
        y = y + (exact_product(y, correction) if shift else product(y, correction))
    return y
