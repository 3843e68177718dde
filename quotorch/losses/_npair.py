"""The N-pair loss (Sohn, 2016), for any batch layout."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from quotorch._torch.precision import no_autocast
from quotorch.losses._pairs import checked_batch


class NPairLoss(torch.nn.Module):
    """The N-pair loss (Sohn, 2016), for any batch layout.

    It is the mean of log(1 + Σₙ exp(aᵀn − aᵀp)) over every anchor a and each of its positives p. The sum is
    over all of the anchor's negatives n. With no positive pair, or no negative, the loss is a zero that
    backpropagates.
    """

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
            products = embeddings @ embeddings.T
            same = labels[:, None] == labels
            # The sum doesn't depend on p, so one log-sum-exp for each anchor serves all its positives. The
            # masked entries are finite, because a log-sum-exp of nothing but −∞ has a NaN gradient.
            negatives = products.masked_fill(same, torch.finfo(products.dtype).min / 2).logsumexp(1)
            terms = -logsigmoid(products - negatives[:, None])
            positive = same.clone().fill_diagonal_(False)
            mean = (terms * positive).sum() / positive.sum().clamp_min(1)
            # This is NaN for an infinite embedding, whose terms could vanish.
            return mean + (0 * embeddings).sum()
