"""The centres of all training classes, and the weights ω that their distances give."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quotorch._torch.devices import reads_are_free
from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_positive

Distance = Callable[[Tensor, Tensor], Tensor]

# σ is chosen to make this the median ω. The paper's mean ω is 0.67 between unrelated classes and 0.8 among
# related ones.
_MEDIAN_WEIGHT = 0.7
_SIGMA_CLASSES = 64  # σ is chosen from at most this many classes, whose 4,032 pairs are enough


class Centers(torch.nn.Module):
    """The class centres c, and the weights ω_kl = exp(−d(c_k, c_l) / 2σ²).

    The weights are computed only when asked for, so no table of all pairs of classes is stored.
    """

    classes: Tensor
    means: Tensor
    sigma: Tensor

    def __init__(self, distance: Distance | None, sigma: float | None) -> None:
        super().__init__()
        if sigma is not None:
            check_positive("sigma", sigma)
        if isinstance(distance, torch.nn.Module) or not (distance is None or callable(distance)):
            # A module would add its parameters to the loss's own state.
            raise ValueError(
                f"distance is a {type(distance).__name__}: give a function of two sets of embeddings, "
                "such as `network.pairwise`"
            )
        self.distance = distance or _mean_squared_differences
        self.chooses_sigma = sigma is None
        self.register_buffer("classes", torch.zeros(0, dtype=torch.long))
        self.register_buffer("means", torch.zeros(0))
        self.register_buffer("sigma", torch.tensor(float(sigma or 1)))
        self._resize_on_loading()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "resizes" not in state:  # absent from pickles that predate the hook
            self._resize_on_loading()

    def _resize_on_loading(self) -> None:
        self.register_load_state_dict_pre_hook(resize_before_loading)
        self.resizes = True

    def update(self, embeddings: Tensor, labels: Tensor) -> None:
        if not embeddings.isfinite().all():
            raise ValueError("the embeddings hold NaN or infinity, so training has diverged: lower its rate")
        # Summed on the CPU, where the order of additions is fixed and so the same on every rank.
        classes, codes, sizes = labels.cpu().unique(return_inverse=True, return_counts=True)
        rows = embeddings.flatten(1).cpu()
        means = rows.new_zeros(len(classes), rows.shape[1]).index_add_(0, codes, rows) / sizes[:, None]
        self.classes = classes.to(embeddings.device)
        self.means = means.unflatten(1, embeddings.shape[1:]).to(embeddings.device)
        if self.chooses_sigma and len(classes) > 1:
            count = min(len(classes), _SIGMA_CLASSES)
            table = self._distances(self.means[torch.arange(count) * len(classes) // count]).cpu()
            median = float(table[~torch.eye(count, dtype=torch.bool)].median())
            if median > 0:
                self.sigma.fill_(math.sqrt(median / (-2 * math.log(_MEDIAN_WEIGHT))))

    def weights(self, classes: Tensor | None) -> Tensor:
        if len(self.classes) == 0:
            raise RuntimeError(
                "there are no class centres yet: call `refresh(embeddings, labels)` whenever `refresh_due`"
            )
        means = self.means if classes is None else self._means_of(classes)
        return (self._distances(means) / (-2 * self.sigma**2)).exp()

    def _means_of(self, classes: Tensor) -> Tensor:
        classes = torch.as_tensor(classes, device=self.classes.device).contiguous()
        rows = torch.searchsorted(self.classes, classes).clamp_max(len(self.classes) - 1)
        unknown = self.classes[rows] != classes
        if reads_are_free(unknown) and unknown.any():
            raise ValueError(
                f"class {classes[unknown][0].item()} has no centre: give `refresh` samples of every class"
            )
        return self.means[rows].masked_fill(unknown.view(-1, *[1] * (self.means.dim() - 1)), torch.nan)

    def _distances(self, means: Tensor) -> Tensor:
        with torch.no_grad(), no_autocast(means.device):
            return self.distance(means, means)


def resize_before_loading(centers: Centers, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A fresh loss knows neither the number of classes nor the embeddings' shape, so take the saved ones."""
    for name in ("classes", "means"):
        if prefix + name in state:
            setattr(centers, name, torch.empty_like(state[prefix + name], device=centers.means.device))


def _mean_squared_differences(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.flatten(1), b.flatten(1)
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").square() / a.shape[1]
