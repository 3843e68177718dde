"""The large-margin nearest-centre loss (Bao, Huang and Xiang, 2021), reconstructed from their prose."""

import torch
from torch import Tensor

from quotorch._torch.devices import reads_are_free
from quotorch._torch.precision import working_dtype
from quotorch._util.checks import check_positive


class LMNCLoss(torch.nn.Module):
    """The large-margin nearest-centre loss of a few-shot episode (Bao, Huang and Xiang, 2021).

    For a query x of class k, it is β·d(x, k) + (1 − β)·Σ [m + d(x, k) − d(x, l)]₊, with the sum over the
    other classes l. The formula is reconstructed from the paper's prose, and the defaults are the paper's.

    Args:
        margin: m, how much further than its own class every other class must be from a query.
        beta: β, the share of the loss that pulls a query toward its own class.
    """

    def __init__(self, *, margin: float = 0.01, beta: float = 0.001) -> None:
        super().__init__()
        check_options(margin, beta)
        self.margin = margin
        self.beta = beta

    def forward(self, distances: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss of one episode.

        Args:
            distances: A few-shot network's output, of shape (queries, ways).
            targets: For each query, the column of its class.

        Returns:
            The mean over the queries.
        """
        return nearest_center_loss(*checked_episode(distances, targets), self.margin, self.beta)

    def extra_repr(self) -> str:
        return f"margin={self.margin}, beta={self.beta}"


def nearest_center_loss(
    distances: Tensor, targets: Tensor, margin: float, beta: float, weights: Tensor | None = None
) -> Tensor:
    """The LMNC loss or, with `weights`, WLMNC. `weights[k, l]` weighs class l for the queries of class k."""
    own = distances.gather(1, targets[:, None])
    pushes = (margin + own - distances).relu().scatter(1, targets[:, None], 0.0)
    if weights is not None:
        pushes = pushes * weights.to(pushes)[targets]
    mean = beta * own.mean() + (1 - beta) * pushes.sum(1).mean()
    return mean + (0 * distances).sum()  # this is NaN if a distance is infinite, which the hinge would hide


def check_options(margin: float, beta: float) -> None:
    check_positive("margin", margin, or_zero=True)
    check_positive("beta", beta, or_zero=True)
    if beta > 1:
        raise ValueError(f"beta is {beta!r}: it is a share, so give at most 1")


def checked_episode(distances: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Check an episode. Return its distances in at least float32, and its targets on the same device."""
    if distances.dim() != 2 or distances.numel() == 0 or not distances.is_floating_point():
        raise ValueError(
            f"distances are {distances.dtype} of shape {tuple(distances.shape)}: "
            "give a floating-point (queries, ways) tensor that is not empty"
        )
    queries, ways = distances.shape
    targets = torch.as_tensor(targets)
    if targets.shape != (queries,) or targets.is_floating_point():
        raise ValueError(
            f"targets are {targets.dtype} of shape {tuple(targets.shape)}: "
            f"give one integer a query, as ({queries},)"
        )
    outside = (targets < 0) | (targets >= ways)
    if reads_are_free(outside) and outside.any():
        raise ValueError(
            f"a target is {int(targets[outside][0])} in an episode of {ways} ways: "
            f"give each query's column in the distances, from 0 to {ways - 1}, and not its label"
        )
    return distances.to(working_dtype(distances.dtype)), targets.to(distances.device, torch.long)
