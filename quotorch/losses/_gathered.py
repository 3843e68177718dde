"""A loss over the batches of all ranks."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed


class GatheredLoss(torch.nn.Module):
    """Apply a loss to the joined batches of all ranks, so that its pairs span the ranks.

    Once DDP or FSDP has averaged the ranks' gradients, they equal those of one process on the joined batch.
    Outside `torch.distributed`, this is the wrapped loss itself.

    Args:
        loss: The loss to wrap.
        group: The ranks whose batches are joined. The default is all.
    """

    def __init__(self, loss: Callable[..., Tensor], *, group: "distributed.ProcessGroup | None" = None):
        super().__init__()
        self.loss = loss
        self.group = group

    def forward(self, *tensors: Tensor) -> Tensor:
        """Join the ranks' batches, and compute the loss. Every rank must call this.

        Args:
            *tensors: The wrapped loss's arguments. Each is joined along its first dimension, whose length may
                differ between ranks.

        Returns:
            The loss of the joined batch.
        """
        if not (distributed.is_available() and distributed.is_initialized()):
            return self.loss(*tensors)
        device = tensors[0].device
        mine = [torch.as_tensor(tensor, device=device) for tensor in tensors]
        lengths = torch.stack(self._gather(torch.tensor(list(map(len, mine)), device=device))).T.tolist()
        return self.loss(*map(self._joined, mine, lengths))

    def _joined(self, mine: Tensor, lengths: list[int]) -> Tensor:
        padded = mine.new_zeros(max(lengths), *mine.shape[1:])
        padded[: len(mine)] = mine.detach()
        parts = [part[:length] for part, length in zip(self._gather(padded), lengths, strict=True)]
        if mine.requires_grad:
            # Each rank backpropagates only its own rows, and the ranks' gradients are then averaged. So
            # multiply this rank's gradient by the number of ranks.
            parts[distributed.get_rank(self.group)] = mine.detach() + len(parts) * (mine - mine.detach())
        return torch.cat(parts)

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(distributed.get_world_size(self.group))]
        distributed.all_gather(parts, tensor, group=self.group)
        return parts
