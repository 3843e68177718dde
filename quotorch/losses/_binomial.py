"""The binomial deviance of cosine similarities (Yi et al., 2014)."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_positive
from quotorch.losses._pairs import checked_batch

_NEGLIGIBLE = 1e-6


class BinomialDevianceLoss(torch.nn.Module):
    """The binomial deviance of the cosine similarities of a batch's pairs (Yi et al., 2014).

    It is the mean of log(1 + exp(−α(cos − β))) over the same-class pairs, plus the mean of log(1 + exp(αη(cos
    − β))) over the different-class pairs. If the batch has no pair of one kind, that mean is a zero that
    backpropagates. A row of zeros has a cosine of zero with every other row.

    Args:
        scale: α, how sharply the loss changes at the boundary.
        boundary: β, the cosine that separates same-class pairs from the others.
        negative_cost: η, an extra factor for the different-class pairs.
    """

    def __init__(self, *, scale: float = 2.0, boundary: float = 0.5, negative_cost: float = 25.0) -> None:
        super().__init__()
        check_positive("scale", scale)
        check_positive("boundary", boundary, or_zero=True)
        check_positive("negative_cost", negative_cost)
        if boundary > 1:
            raise ValueError(f"boundary is {boundary!r}: it is a cosine, so give at most 1")
        self.scale = scale
        self.boundary = boundary
        self.negative_cost = negative_cost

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
            directions = _directions(embeddings)
            logits = self.scale * (directions @ directions.T - self.boundary)
            same = labels[:, None] == labels
            deviance = -logsigmoid(torch.where(same, logits, -self.negative_cost * logits))
            positive, negative = (
                (deviance * pairs).sum() / pairs.sum().clamp_min(1) for pairs in (same.triu(1), ~same)
            )
            return positive + negative

    def extra_repr(self) -> str:
        return f"scale={self.scale}, boundary={self.boundary}, negative_cost={self.negative_cost}"


def _directions(x: Tensor) -> Tensor:
    """Scale the rows to length one. A row near zero stays near zero, or its gradient would be huge."""
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    unit = norms.detach().max().clamp_min(1)
    return x / torch.where(norms < _NEGLIGIBLE * unit, unit, norms)
