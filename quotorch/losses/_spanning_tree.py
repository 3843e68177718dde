"""The two-stream loss of Xu, Yang, Deng and Zheng (CVPR 2019)."""

import torch
from torch import Tensor

from quotorch._checks import check_choice, check_positive
from quotorch._precision import no_autocast
from quotorch.losses._pairs import centered, checked_batch, squared_distances
from quotorch.losses._prim import nearest_of, spanning_forest


class SpanningTreeLoss(torch.nn.Module):
    """The sum of two terms (Σ_P [D − α + β]₊² + Σ_N [α + β − D]₊²) / (number of violating pairs).

    D is the Euclidean distance. In the graph term, P is the edges of each class's minimum spanning
    tree in the neat batch, and N is that batch's different-class pairs. In the shuffled term, P joins
    each shuffled sample to its nearest classmate in the neat batch, and N is the different-class
    pairs across the streams. With no violating pair, it is a zero that backpropagates.

    Args:
        boundary: α, the distance that parts positives from negatives. It must suit the embeddings' scale.
        margin: β, how far from the boundary a pair must be.
        terms: ``"both"``, or ``"graph"`` or ``"shuffled"`` alone.
        positives: the graph term's P: ``"tree"``, or ``"all"`` same-class pairs.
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
            total = (0 * x).sum()  # a non-finite row shows even if no pair uses it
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
