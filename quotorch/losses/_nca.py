"""Neighbourhood components analysis (Goldberger et al., 2004)."""

import torch
from torch import Tensor

from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_positive
from quotorch.losses._pairs import centered, checked_batch, squared_distances

# A neighbour e⁻⁵⁰ times as likely as the nearest changes no digit, and smaller weights
# are denormal numbers, on which a CPU is many times slower.
_LOGIT_RANGE = 50.0


class NCALoss(torch.nn.Module):
    """Neighbourhood components analysis: a smooth leave-one-out error of the nearest neighbour.

    Each sample i picks a neighbour j ≠ i with a probability proportional to exp(−‖xᵢ − xⱼ‖² / temperature).
    Its loss is the probability that the neighbour has another class. The mean is over the samples that have a
    classmate in the batch. If none has, the loss is a zero that backpropagates.

    Args:
        temperature: The divisor of the squared distances. A lower one favours the nearest neighbours more.
    """

    def __init__(self, *, temperature: float = 1.0) -> None:
        super().__init__()
        check_positive("temperature", temperature)
        self.temperature = temperature

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of one batch.

        Args:
            embeddings: A tensor of shape (batch, width).
            labels: An integer for each embedding.

        Returns:
            The loss, as a scalar.
        """
        embeddings, labels = checked_batch(embeddings, labels)
        with no_autocast(embeddings.device):
            logits = squared_distances(centered(embeddings)) / -self.temperature
            logits.diagonal().add_(torch.finfo(logits.dtype).min)
            floor = logits.detach().amax(1, keepdim=True) - _LOGIT_RANGE
            chances = logits.masked_fill(logits < floor, -torch.inf).softmax(1)
            other = labels[:, None] != labels
            has_classmate = other.sum(1) < len(labels) - 1
            return ((chances * other).sum(1) * has_classmate).sum() / has_classmate.sum().clamp_min(1)

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"
