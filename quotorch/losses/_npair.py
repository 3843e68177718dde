"""The N-pair loss (Sohn, 2016), for any batch layout."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from quotorch._precision import no_autocast
from quotorch.losses._pairs import checked_batch


class NPairLoss(torch.nn.Module):
    """The mean of log(1 + Σₙ exp(aᵀn − aᵀp)) over every anchor a and each of its positives p.

    The sum is over all of the anchor's negatives. With no positive pair, or no negative, it is a
    zero that backpropagates.
    """

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        embeddings, labels = checked_batch(embeddings, labels)
        with no_autocast(embeddings.device):
            products = embeddings @ embeddings.T
            same = labels[:, None] == labels
            # The sum doesn't depend on p, so one log-sum-exp an anchor serves all its positives.
            # The fill is finite, as the gradient of a log-sum-exp of only −∞ is NaN.
            negatives = products.masked_fill(same, torch.finfo(products.dtype).min / 2).logsumexp(1)
            terms = -logsigmoid(products - negatives[:, None])
            positive = same.clone().fill_diagonal_(False)
            mean = (terms * positive).sum() / positive.sum().clamp_min(1)
            return mean + (0 * embeddings).sum()  # an infinite product can make its terms vanish
