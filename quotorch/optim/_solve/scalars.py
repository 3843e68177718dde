"""The numbers that `minimize` branches on. Reading one waits for a GPU, so they are read together."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def read(scalars: Sequence[Tensor]) -> list[float]:
    if scalars[0].is_cpu:
        return [one.item() for one in scalars]
    return torch.stack([one.to(scalars[0].device) for one in scalars]).tolist()


def dot(u: Tensor, v: Tensor) -> float:
    return torch.dot(u, v).item()


def root_of_dot(u: Tensor, v: Tensor, product: float | None = None) -> float:
    """√|u·v|, also where the products overflow or underflow. `product` is u·v, if that was read already."""
    square = abs(torch.dot(u, v).item() if product is None else product)
    if 1e-30 < square < 1e30:
        return math.sqrt(square)
    first, second = (one.abs().max().item() or 1.0 for one in (u, v))
    return math.sqrt(abs(dot(u / first, v / second))) * math.sqrt(first) * math.sqrt(second)


def norm(x: Tensor) -> float:
    return _in_range(x, torch.linalg.vector_norm(x).item())


def norms_of(tensors: Sequence[Tensor]) -> list[float]:
    return list(map(_in_range, tensors, read([torch.linalg.vector_norm(x) for x in tensors])))


def _in_range(x: Tensor, length: float) -> float:
    """The length of `x`, which is measured again if its squares may have overflowed or underflowed."""
    if 1e-15 < length < 1e15:
        return length
    largest = x.abs().max().item() or 1.0
    return torch.linalg.vector_norm(x / largest).item() * largest
