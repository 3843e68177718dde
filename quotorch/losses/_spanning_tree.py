"""The two-stream loss of Xu, Yang, Deng and Zheng (CVPR 2019)."""

import torch
from torch import Tensor

from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_choice, check_positive
from quotorch.losses._pairs import centered, checked_batch, squared_distances
from quotorch.losses._prim import nearest_of, spanning_forest


class SpanningTreeLoss(torch.nn.Module):
    """The two-stream loss of Xu et al. (2019), which pulls a class together along its spanning tree.

    It takes a *neat* batch, with several samples of each class, and a *shuffled* batch of any samples. It is
    the sum of two terms. Each term adds up [D − α + β]₊² over its positive pairs and [α + β − D]₊² over its
    negative pairs, where D is the Euclidean distance, and divides by the number of pairs that violate their
    margin. With no such pair, the loss is a zero that backpropagates.

    - In the *graph* term, the positives are the edges of each class's minimum spanning tree in the neat
      batch, and the negatives are that batch's different-class pairs.
    - In the *shuffled* term, the positives join each shuffled sample to its nearest classmate in the neat
      batch, and the negatives are the different-class pairs across the two batches.

    Each pair counts once, and negatives count even in a batch with no positive pair. Prim's algorithm grows
    all the trees at once on the embeddings' device, in one step for each sample of the largest class. On an
    accelerator, a neat batch of up to 128 takes one step for each of its samples instead, so that the host
    never waits to read a value.

    Args:
        boundary: α, the distance that separates positives from negatives. Set it near a typical distance
            between your embeddings. The default is the paper's, for unnormalized 512-wide ones.
        margin: β, how far from the boundary a pair must be.
        terms: `"both"`, or `"graph"` or `"shuffled"` for one term alone.
        positives: The graph term's positives: `"tree"` for the trees' edges, or `"all"` for every same-class
            pair.
    """

    def __init__(
        self, *, boundary: float = 30.0, margin: float = 0.5, terms: str = "both", positives: str = "tree"
    ) -> None:
        super().__init__()
        check_positive("boundary", boundary)
        check_positive("margin", margin, or_zero=True)
        check_choice("terms", terms, ("both", "graph", "shuffled"))
        check_choice("positives", positives, ("tree", "all"))
        self.boundary = boundary
        self.margin = margin
        self.terms = terms
        self.positives = positives

    def forward(self, neat: Tensor, neat_labels: Tensor, shuffled: Tensor, shuffled_labels: Tensor) -> Tensor:
        """Compute the loss of one step.

        Args:
            neat: The neat batch's embeddings, of shape (n, width).
            neat_labels: An integer for each of them.
            shuffled: The shuffled batch's embeddings, of shape (m, width).
            shuffled_labels: An integer for each of them.

        Returns:
            The loss, as a scalar.
        """
        neat, neat_labels = checked_batch(neat, neat_labels)
        shuffled, shuffled_labels = checked_batch(shuffled, shuffled_labels)
        if neat.shape[1] != shuffled.shape[1]:
            raise ValueError(
                f"the neat embeddings are {neat.shape[1]} wide and the shuffled ones {shuffled.shape[1]}: "
                "embed both streams with the same model"
            )
        with no_autocast(neat.device):
            x = centered(torch.cat([neat, shuffled]))
            squared = squared_distances(x)[:, : len(neat)]
            within, across = _root(squared).split([len(neat), len(shuffled)])
            total = (0 * x).sum()  # zero, or NaN if any row is not finite, even one that no pair uses
            if self.terms != "shuffled":
                same = neat_labels[:, None] == neat_labels
                positive = spanning_forest(within, same) if self.positives == "tree" else same.triu(1)
                total = total + self._term(within, positive, (~same).triu(1))
            if self.terms != "graph":
                same = shuffled_labels[:, None] == neat_labels
                total = total + self._term(across, nearest_of(across, same), ~same)
            return total

    def _term(self, distances: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        beyond = distances - self.boundary
        excess = (torch.where(positive, beyond, -beyond) + self.margin).relu() * (positive | negative)
        return excess.square().sum() / (excess > 0).sum().clamp_min(1)

    def extra_repr(self) -> str:
        return (
            f"boundary={self.boundary}, margin={self.margin}, "
            f"terms={self.terms!r}, positives={self.positives!r}"
        )


def _root(squared: Tensor) -> Tensor:
    """The square root, with a gradient of zero in place of infinity where two points meet."""
    meet = squared <= 0
    return squared.masked_fill(meet, 1).sqrt().masked_fill(meet, 0)
