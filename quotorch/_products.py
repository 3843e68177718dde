"""Large float32 matrix products on AMD's CPUs, as 1×1 convolutions.

torch multiplies matrices with MKL, which leaves AVX-512 unused on those CPUs. It convolves with oneDNN, which
uses it, and is up to twice as fast.
"""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d

from quotorch._device import convolutions_are_faster

_LEAST_SIDE, _LEAST_WORK = 128, 2**25  # below these, oneDNN's reordering costs more than it saves


def convolving_pays(left: Tensor, right: Tensor) -> bool:
    """For the product of two matrices."""
    if left.numel() * right.numel() < _LEAST_WORK * _LEAST_SIDE:  # a quick no, for the smallest steps
        return False
    if min(*left.shape, right.shape[1]) < _LEAST_SIDE or len(left) * right.numel() < _LEAST_WORK:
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
