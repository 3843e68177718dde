"""Weights that FSDP2 or tensor parallelism has cut up, seen whole. Every rank must make the same calls."""

from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    return hasattr(tensor, "full_tensor")  # not isinstance: importing DTensor is slow


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@torch.no_grad()
def write_(target: Tensor, value: Tensor, *, ranks_agree: bool = False) -> None:
    """Copy a whole ``value`` into ``target``. Unless the ranks agree on it, the first one's counts."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = target.device_mesh, target.placements
        value = distribute_tensor(
            value.contiguous(), mesh, placements, src_data_rank=None if ranks_agree else 0
        )
    target.copy_(value)
