"""The binomial deviance of cosine similarities (Yi et al., 2014)."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from quotorch._checks import check_positive
from quotorch._precision import no_autocast
from quotorch.losses._pairs import checked_batch

_NEGLIGIBLE = 1e-6


class BinomialDevianceLoss(torch.nn.Module):
    """mean_P log(1 + exp(−α(cos − β))) + mean_N log(1 + exp(αη(cos − β))), over a batch's pairs.

    A kind of pair that the batch lacks adds a zero that backpropagates. A zero row has a cosine of
    zero with every other.

    Args:
        scale: α.
        boundary: β, the cosine that parts positives from negatives.
        negative_cost: η.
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
    """Unit rows. A row of next to no length stays so: dividing by its norm would blow its gradient up."""
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    unit = norms.detach().max().clamp_min(1)
    return x / torch.where(norms < _NEGLIGIBLE * unit, unit, norms)
