"""Graph consistency between groups of samples. The method is the subject of patent CN113516141B."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_choice, check_positive
from quotorch.losses._pairs import centered, checked_batch, squared_distances


class GraphConsistencyLoss(torch.nn.Module):
    """A penalty on how much the similarity graphs of groups with the same labels differ.

    A group's graph is Sᵢⱼ = exp(−‖xᵢ − xⱼ‖² / σ). Add this penalty to a metric loss. The method is the
    subject of patent CN113516141B.

    The patent states the `"matrix"` and `"edges"` forms. The graph's formula is reconstructed, and so is the
    `"propagated"` form, which is the least certain. The patent's σ and the penalty's weight are unknown. No
    form is divided by the groups' size, so choose that weight for each form and size. Identical groups give
    zero, with a gradient of zero.

    Args:
        sigma: σ, which should be near a typical squared distance. Far below it, every graph is the identity,
            and the `"matrix"` and `"edges"` forms vanish.
        form: How two graphs S′ and S″ are compared. `"matrix"` is the Frobenius norm of S′ − S″. `"edges"` is
            the weighted sum of |S′ᵢⱼ − S″ᵢⱼ| over the pairs. `"propagated"` is the Frobenius norm of S′X′ −
            S″X″, where X holds a group's embeddings.
        same_class_weight: The weight of a same-class pair in the `"edges"` form. 0 leaves those pairs out.
        different_class_weight: The weight of a different-class pair in the `"edges"` form.
    """

    def __init__(
        self,
        *,
        sigma: float = 1.0,
        form: str = "matrix",
        same_class_weight: float = 1.0,
        different_class_weight: float = 1.0,
    ) -> None:
        super().__init__()
        check_positive("sigma", sigma)
        check_choice("form", form, ("matrix", "edges", "propagated"))
        weights = {"same_class_weight": same_class_weight, "different_class_weight": different_class_weight}
        for name, weight in weights.items():
            check_positive(name, weight, or_zero=True)
            if weight != 1 and form != "edges":
                raise ValueError(f"{name} is {weight!r}, which form {form!r} ignores: pass form='edges'")
        self.sigma = sigma
        self.form = form
        self.same_class_weight = same_class_weight
        self.different_class_weight = different_class_weight

    def forward(self, groups: Tensor | Sequence[Tensor], labels: Tensor) -> Tensor:
        """Compute the penalty.

        Args:
            groups: The embeddings, as one (groups, n, width) tensor or a list of (n, width) tensors.
            labels: The n integer labels, which are the same in every group.

        Returns:
            The mean penalty over all pairs of groups.
        """
        members, labels = _checked_groups(groups, labels)
        with no_autocast(labels.device):
            graphs = [self._graph(x) for x in members]
            gaps = torch.stack([one - other for one, other in combinations(graphs, 2)])
            if self.form != "edges":
                # Unlike the root of a sum of squares, the norm has a gradient of zero at zero.
                return torch.linalg.vector_norm(gaps, dim=(1, 2)).mean()
            weights = torch.full_like(gaps[0], self.different_class_weight)
            weights.masked_fill_(labels[:, None] == labels, self.same_class_weight)
            return (gaps.abs() * weights.triu(1)).sum() / len(gaps)

    def _graph(self, x: Tensor) -> Tensor:
        """S, or SX in the propagated form."""
        similarities = (squared_distances(centered(x)).clamp_min(0) / -self.sigma).exp()
        # Copy x, because a product's rounding can depend on its address, and equal groups must cancel
        # exactly.
        return similarities @ x.clone() if self.form == "propagated" else similarities

    def extra_repr(self) -> str:
        weights = f", weights=({self.same_class_weight}, {self.different_class_weight})"
        return f"sigma={self.sigma}, form={self.form!r}{weights if self.form == 'edges' else ''}"


def _checked_groups(groups: Tensor | Sequence[Tensor], labels: Tensor) -> tuple[list[Tensor], Tensor]:
    shapes = {tuple(group.shape) for group in groups}
    if len(groups) < 2 or len(shapes) > 1 or groups[0].dim() != 2:
        raise ValueError(
            f"there are {len(groups)} groups of shape {' and '.join(map(str, sorted(shapes)))}: give two or "
            "more of one shape (n, width), as `embeddings.unflatten(0, (groups, -1))` does"
        )
    checked = [checked_batch(group, labels) for group in groups]
    return [x for x, _ in checked], checked[0][1]
