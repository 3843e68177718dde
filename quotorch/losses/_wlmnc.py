"""The weighted large-margin nearest-centre loss (Bao, Huang and Xiang, 2021), reconstructed."""

import torch
from torch import Tensor, distributed

from quotorch._torch.internals import function_transform_is_active
from quotorch._util.checks import check_count
from quotorch.losses._centers import Centers, Distance
from quotorch.losses._gathered import GatheredLoss
from quotorch.losses._lmnc import check_options, checked_episode, nearest_center_loss
from quotorch.losses._pairs import checked_batch
from quotorch.losses._plateau import Plateau


class WLMNCLoss(torch.nn.Module):
    """`LMNCLoss` with a weight for each pair of classes, so that similar classes are pushed apart more.

    For a query of class k, the hinge of class l has the weight ω = exp(−d(cₖ, cₗ) / 2σ²), where c is a
    class's centre.

    The loss acts as plain LMNC until that has converged, and then switches to the weights. From then on it
    needs the centres: call `refresh` before any episode at which `refresh_due` is true.

    Each call in training mode counts as an episode, except under `torch.func`, which allows no change of
    state. Under `torch.distributed`, every rank must make the same training calls and `refresh` calls, and
    all ranks hold the same state.

    The formula of ω is reconstructed from the paper's prose. The test for convergence and the choice of σ are
    quotorch's own. `state_dict()` is all tensors, and loads into a fresh loss with the same options.

    Args:
        margin: How much further than its own class every other class must be from a query.
        beta: The share of the loss that pulls a query toward its own class.
        distance: d, as a function that gives the table of distances between two sets of embeddings, such as a
            few-shot network's `pairwise`. The default is the prototypical network's distance.
        sigma: σ. By default, each refresh picks the σ that makes the median weight 0.7, near the paper's
            mean.
        refresh_every: After how many episodes the centres are due for a refresh.
        window: Over how many episodes the loss is averaged to test for convergence.
        tolerance: LMNC has converged when a window's mean loss is less than this share below that of the
            window before.
        group: The ranks that train together. The default is all.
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
        # Every call branches on these two, so they are Python values and not buffers. `get_extra_state` saves
        # them.
        self._switched = False
        self._age = 0  # episodes since the last refresh

    def forward(self, distances: Tensor, targets: Tensor, classes: Tensor) -> Tensor:
        """Compute the loss of one episode.

        Args:
            distances: A few-shot network's output, of shape (queries, ways).
            targets: For each query, the column of its class.
            classes: For each column, the integer label that its class has in the training data.

        Returns:
            The mean over the queries.
        """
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
        if self.training and not function_transform_is_active():
            self._age += 1
            if not weighted and self._plateau.reached_after(loss):
                self.switch()
        return loss

    @property
    def weighted(self) -> bool:
        """Whether the loss has switched from plain LMNC to the weights."""
        return self._switched

    @property
    def refresh_due(self) -> bool:
        """Whether to call `refresh`: true right after the switch, and then every `refresh_every` episodes."""
        return self.weighted and (len(self.centers) == 0 or self._age >= self.refresh_every)

    @property
    def centers(self) -> Tensor:
        """The class centres, in the order of the sorted labels. It is empty before the first refresh."""
        return self._centers.means

    @property
    def sigma(self) -> float:
        """The σ in use."""
        return float(self._centers.sigma)

    def switch(self) -> None:
        """Switch to the weights now, whether or not LMNC has converged.

        Call it on all ranks at the same step. A second call does nothing.
        """
        if not self.weighted:
            self._switched, self._age = True, self.refresh_every

    def refresh(self, embeddings: Tensor, labels: Tensor) -> None:
        """Set the centres to the class means of these embeddings.

        Args:
            embeddings: Vectors or feature maps of some samples of every training class. Each rank may give
                all of them, or only its share. The paper takes 20 of each class.
            labels: An integer for each of them.
        """
        rows, labels = checked_batch(embeddings.flatten(1) if embeddings.dim() > 2 else embeddings, labels)
        embeddings = rows.detach().reshape(embeddings.shape)
        self._centers.update(self._of_all_ranks(embeddings), self._of_all_ranks(labels))
        self._age = 0

    def weights(self, classes: Tensor | None = None) -> Tensor:
        """Compute the weights ω from the present centres.

        Args:
            classes: The labels of the classes to include. The default is all, in sorted order.

        Returns:
            A square matrix, whose row k holds the weights for the queries of class k.
        """
        return self._centers.weights(classes)

    def get_extra_state(self) -> Tensor:
        """Whether the loss has switched, and the number of episodes since the last refresh."""
        return torch.tensor([self._switched, self._age])

    def set_extra_state(self, state: Tensor) -> None:
        self._switched, self._age = bool(state[0]), int(state[1])

    def extra_repr(self) -> str:
        return f"margin={self.margin}, beta={self.beta}, refresh_every={self.refresh_every}"
