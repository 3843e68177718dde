"""The neighbourhood loss. It runs over fixed chunks of rows, so it is deterministic and linear in time."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

_BLOCK_ROWS = 256  # whose similarities to a chunk fit in the processor's cache
_NEGLIGIBLE = 1e-20  # smaller probabilities become zero, as denormal numbers slow products down


class Chunk:
    """Rows whose classmates are side by side. `classes` and `groups` are given on the CPU.

    All that the loss needs of them is put on the device once, so that no evaluation waits for it.

    Attributes:
        blocks: For each block, its rows, the rows among which their classmates are, and the places in it of
            those that share their group with another.
    """

    def __init__(self, x: Tensor, classes: Tensor, groups: Tensor) -> None:
        sizes = classes.unique_consecutive(return_counts=True)[1]
        ends = sizes.cumsum(0).repeat_interleave(sizes)
        starts = ends - sizes.repeat_interleave(sizes)
        _, groups, group_sizes = groups.unique(return_inverse=True, return_counts=True)
        sharing = [part.nonzero()[:, 0] for part in (group_sizes[groups] > 1).split(_BLOCK_ROWS)]
        parts = [classes, groups, *sharing]
        self.classes, self.groups, *sharing = torch.cat(parts).to(x.device).split([len(one) for one in parts])
        blocks = [slice(first, min(first + _BLOCK_ROWS, len(x))) for first in range(0, len(x), _BLOCK_ROWS)]
        near = [slice(int(starts[block.start]), int(ends[block.stop - 1])) for block in blocks]
        self.x, self.blocks = x, list(zip(blocks, near, sharing, strict=True))


@dataclass(frozen=True)
class Neighbourhoods:
    """Each row picks one of another group in its chunk, with the probabilities softmax(−‖zᵢ − zⱼ‖² / 2T).

    NCA's loss is −log of the probability that it picks a classmate. The supervised contrastive loss is the
    mean of −log of each classmate's probability, so it draws a whole class together.
    """

    temperature: float
    contrast: float  # the supervised contrastive loss's share; NCA has the rest
    unit_length: bool

    def of(self, chunks: list[Chunk], mapping: Tensor) -> Tensor:
        """The mean loss of the chunks, with its gradient, in the memory of one chunk."""
        total, gradient = mapping.new_zeros(()), torch.zeros_like(mapping)
        rows = sum(len(chunk.x) for chunk in chunks)
        with torch.no_grad():
            for chunk in chunks:
                raw = chunk.x @ mapping
                z = normalize(raw) if self.unit_length else raw
                loss, slope = self._of_chunk(z, chunk)
                if self.unit_length:
                    slope = (slope - z * (slope * z).sum(1, keepdim=True)) / raw.norm(
                        dim=1, keepdim=True
                    ).clamp_min(1e-6)
                total += loss
                gradient.addmm_(chunk.x.T, slope)
        return (total + ((mapping - mapping.detach()) * gradient).sum()) / rows

    def _of_chunk(self, z: Tensor, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """The summed loss and its gradient in z."""
        classes, groups, loss = chunk.classes, chunk.groups, z.new_zeros(())
        # With a last column of −‖z‖²/2, one product gives the logits, up to a constant in each row.
        keys = torch.cat([z, z.square().sum(1, keepdim=True) / -2], 1) / self.temperature
        queries = torch.nn.functional.pad(z, (0, 1), value=1)
        by_query, by_key = torch.empty_like(z), torch.zeros_like(queries)
        for block, near, sharing in chunk.blocks:
            logits = queries[block] @ keys.T
            logits.diagonal(block.start).fill_(-1e30)
            logits[sharing] = logits[sharing].masked_fill_(groups[block][sharing, None] == groups, -1e30)
            same = ((classes[block, None] == classes[near]) & (logits[:, near] > -1e30)).to(z.dtype)
            weights, its_loss = self._slopes(logits, same, near)
            loss += its_loss
            by_query[block] = weights @ z
            by_key.addmm_(weights.T, queries[block])
        return loss, (by_query + by_key[:, :-1] - by_key[:, -1:] * z) / self.temperature

    def _slopes(self, logits: Tensor, same: Tensor, near: slice) -> tuple[Tensor, Tensor]:
        """The loss's derivative in each logit, and the loss. A row without classmates has neither."""
        weights = torch.threshold_(logits.softmax(1), _NEGLIGIBLE, 0)
        log_total = logits.amax(1, keepdim=True) - weights.amax(1, keepdim=True).log()
        own = torch.where(same > 0, logits[:, near], -1e30)
        among_own = torch.threshold_(own.softmax(1), _NEGLIGIBLE, 0)
        log_own = own.amax(1, keepdim=True) - among_own.amax(1, keepdim=True).log()
        classmates = same.sum(1, keepdim=True)
        evenly = same / classmates.clamp_min(1)
        mean_logit = (evenly * logits[:, near]).sum(1, keepdim=True)
        weights[:, near] -= among_own.lerp_(evenly, self.contrast)
        counted = classmates > 0
        loss = torch.where(counted, log_total - log_own.lerp(mean_logit, self.contrast), 0).sum()
        return weights.mul_(counted), loss
