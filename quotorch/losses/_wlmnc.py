"""The weighted large-margin nearest-centre loss (Bao, Huang and Xiang, 2021), reconstructed."""

import torch
from torch import Tensor, distributed

from quotorch._checks import check_count
from quotorch.losses._centers import Centers, Distance
from quotorch.losses._gathered import GatheredLoss
from quotorch.losses._lmnc import check_options, checked_episode, nearest_center_loss
from quotorch.losses._pairs import checked_batch
from quotorch.losses._plateau import Plateau


class WLMNCLoss(torch.nn.Module):
    """`LMNCLoss` with the hinge of class l for a query of class k weighted by exp(−d(c_k, c_l) / 2σ²).

    It acts as LMNC until that has converged: until the mean loss over a window of episodes is not
    ``tolerance`` below the mean over the window before. From then on it needs the class centres c:
    call `refresh` before any episode at which `refresh_due` is true.

    Each call in training mode counts as an episode. Under `torch.distributed`, such calls and
    `refresh` are collective, and all ranks hold the same state.

    Args:
        margin, beta: as in `LMNCLoss`.
        distance: d, as a function of two sets of embeddings that gives their table of distances:
            a few-shot network's ``pairwise``. The default is the prototypical network's.
        sigma: σ. By default each refresh picks the one that makes the median weight 0.7.
        refresh_every: how many episodes the centres serve for.
        group: the ranks that train together. The default is all.
    """

    def __init__(
        self,
        *,
        margin: float = 0.01,
        beta: float = 0.001,
        distance: Distance | None = None,
        sigma: float | None = None,
        refresh_every: int = 1000,
        window: int = 500,
        tolerance: float = 0.01,
        group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_options(margin, beta)
        check_count("refresh_every", refresh_every)
        self.margin = margin
        self.beta = beta
        self.refresh_every = refresh_every
        self._centers = Centers(distance, sigma)
        self._plateau = Plateau(window, tolerance, group)
        self._of_all_ranks = GatheredLoss(torch.nn.Identity(), group=group)
        # These steer every call, so they live on the host, and are saved as the extra state.
        self._switched = False
        self._age = 0  # episodes since the last refresh

    def forward(self, distances: Tensor, targets: Tensor, classes: Tensor) -> Tensor:
        """``classes`` holds the training label of each column of ``distances``."""
        distances, targets = checked_episode(distances, targets)
        classes = torch.as_tensor(classes)
        if classes.shape != distances.shape[1:] or classes.is_floating_point():
            raise ValueError(
                f"classes are {classes.dtype} of shape {tuple(classes.shape)}: "
                f"give the integer label of each column of the distances, as ({distances.shape[1]},)"
            )
        weighted = self.weighted
        # A validation pass may come between the switch and the first refresh.
        weights = self.weights(classes) if weighted and (self.training or len(self.centers)) else None
        loss = nearest_center_loss(distances, targets, self.margin, self.beta, weights)
        if self.training:
            self._age += 1
            if not weighted and self._plateau.reached_after(loss):
                self.switch()
        return loss

    @property
    def weighted(self) -> bool:
        """Whether the switch from LMNC has come."""
        return self._switched

    @property
    def refresh_due(self) -> bool:
        """True right after the switch, and ``refresh_every`` episodes after each refresh from then on."""
        return self.weighted and (len(self.centers) == 0 or self._age >= self.refresh_every)

    @property
    def centers(self) -> Tensor:
        """A row for each class, in the order of the labels. Empty before the first refresh."""
        return self._centers.means

    @property
    def sigma(self) -> float:
        """The σ in use."""
        return float(self._centers.sigma)

    def switch(self) -> None:
        """Start weighting, converged or not. Call it on all ranks at one step. A repeat does nothing."""
        if not self.weighted:
            self._switched, self._age = True, self.refresh_every

    def refresh(self, embeddings: Tensor, labels: Tensor) -> None:
        """Make the centres the class means of ``embeddings``, which may be vectors or feature maps.

        Give some samples of every training class. Each rank may give all of them, or its share.
        """
        rows, labels = checked_batch(embeddings.flatten(1) if embeddings.dim() > 2 else embeddings, labels)
        embeddings = rows.detach().reshape(embeddings.shape)
        self._centers.update(self._of_all_ranks(embeddings), self._of_all_ranks(labels))
        self._age = 0

    def weights(self, classes: Tensor | None = None) -> Tensor:
        """The matrix ω of these labels, or of all in order. Row k is for the queries of class k."""
        return self._centers.weights(classes)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self._switched, self._age])

    def set_extra_state(self, state: Tensor) -> None:
        self._switched, self._age = bool(state[0]), int(state[1])

    def extra_repr(self) -> str:
        return f"margin={self.margin}, beta={self.beta}, refresh_every={self.refresh_every}"
