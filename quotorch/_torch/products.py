"""Matrix products that keep their dtype's precision, and are as fast as the device allows."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d

from quotorch._torch.devices import convolutions_are_faster, products_are_exact

# BLAS may add up a long, thin product term by term, and so lose digits. Longer sums are split into parts.
LONGEST_SUM = 8192
_LEAST_SIDE, _LEAST_WORK = 128, 2**25  # below these, a convolution's reordering costs more than it saves


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, in left's memory layout: layers store their weights transposed, and mixing is slow.

    Where torch rounds a product's inputs to TF32 or bfloat16, each factor is split into a head, which that
    rounding leaves as it is, and a small tail.
    """
    if products_are_exact(left):
        return _product(left, right)
    left_head, right_head = _head(left), _head(right)
    tails = _product(left - left_head, right) + _product(left_head, right - right_head)
    return _product(left_head, right_head) + tails


def add_product_(target: Tensor, left: Tensor, right: Tensor, *, alpha: float = 1.0, beta: int = 1) -> Tensor:
    """target ← beta · target + alpha · left @ right, for a beta of 1 or 0. BLAS needs no temporary for it."""
    if target.dim() == 2 and products_are_exact(left) and not convolving_pays(left, right):
        return target.addmm_(left, right, alpha=alpha, beta=beta)
    return target.add_(product(left, right), alpha=alpha) if beta else target.copy_(product(left, right))


def gram_of(y: Tensor) -> Tensor:
    """yᴴy."""
    if y.shape[-2] > LONGEST_SUM:
        return torch.stack([gram_of(rows) for rows in y.split(LONGEST_SUM, -2)]).sum(0)
    if products_are_exact(y):
        return _product(y.mH, y)
    head = _head(y)
    cross = _product((y + head).mH, y - head)
    return _product(head.mH, head) + (cross + cross.mH) / 2


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.dim() == 2 and convolving_pays(left, right):
        return convolved(left, right)
    return (
        (right.mT @ left.mT).mT if left.stride(-2) == 1 and left.shape[-2] >= left.shape[-1] else left @ right
    )


def _head(a: Tensor) -> Tensor:
    """`a` rounded to bfloat16's 8 bits. A compiler would drop a conversion there and back."""
    if a.is_complex():
        return torch.complex(_head(a.real), _head(a.resolve_conj().imag))
    return ((a.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)


def convolving_pays(left: Tensor, right: Tensor) -> bool:
    """On AMD's CPUs, torch's products leave AVX-512 unused. Its convolutions use it, for twice the speed."""
    if len(left) * right.numel() < _LEAST_WORK or min(*left.shape, right.shape[1]) < _LEAST_SIDE:
        return False
    return left.dtype == torch.float32 and not torch.is_grad_enabled() and convolutions_are_faster(left)


def convolved(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, in left's memory layout. A row of `left` is a pixel, and its columns are the channels."""
    if left.stride(1) != 1 and right.stride(1) != 1:
        return convolved(right.T, left.T).T if right.stride(0) == 1 else convolved(left, right.contiguous())
    image = left[None, :, None].permute(0, 3, 1, 2) if left.stride(1) == 1 else left.T[None, :, :, None]
    if right.stride(1) == 1:
        return conv_transpose2d(image, right[:, :, None, None])[0, :, :, 0].T
    return conv2d(image, right.T[:, :, None, None])[0, :, :, 0].T
