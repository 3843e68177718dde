"""Read and write weights that FSDP2 or tensor parallelism has split between ranks.

Every rank must make the same calls.
"""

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
    """Copy a whole tensor into `target`, which may be sharded. Without `ranks_agree`, rank 0's is used."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = target.device_mesh, target.placements
        value = distribute_tensor(
            value.contiguous(), mesh, placements, src_data_rank=None if ranks_agree else 0
        )
    target.copy_(value)
