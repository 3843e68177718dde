"""What the linear and convolutional layers share."""

from typing import Any

import geoopt
import torch
from torch import Tensor, nn

from quotorch._sharding import write_
from quotorch.nn._constrain import describe, layout_of
from quotorch.nn._ownership import own


class ManifoldLayer(nn.Module):
    """Goes before a stock layer in the bases: a weight on a manifold, and an optional scale an output."""

    weight: Tensor
    bias: Tensor | None
    scale: nn.Parameter | None

    def _constrain(self, manifold: geoopt.Manifold, *, scale: bool) -> None:
        own(self, "weight", layout_of(self, "weight", manifold, describe(self, "weight")))
        self.register_parameter(
            "scale", nn.Parameter(self.weight.new_empty(len(self.weight))) if scale else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw a random orthonormal weight."""
        weight = self.weight
        manifold = getattr(weight, "manifold", None)
        if manifold is not None:  # torch's constructor calls this before there is one
            self._start_at(manifold.random(weight.shape, dtype=weight.dtype, device=weight.device).detach())

    @torch.no_grad()
    def _start_at(self, weight: Tensor) -> None:
        write_(self.weight, weight)
        if self.scale is not None:
            self.scale.fill_(1)
        if self.bias is not None:
            self.bias.zero_()

    def _scaled_weight(self) -> Tensor:
        weight, scale = self.weight, self.scale
        return weight if scale is None else scale.view(-1, *[1] * (weight.dim() - 1)) * weight

    @torch.no_grad()
    def _become_stock(self: Any) -> None:
        if not type(self).__module__.startswith("quotorch."):
            return  # a user's subclass may have a forward of its own
        if self.scale is not None:
            self.weight = nn.Parameter(self._scaled_weight(), self.weight.requires_grad)
        del self.scale
        self.__class__ = nn.Linear if isinstance(self, nn.Linear) else nn.Conv2d

    def extra_repr(self) -> str:
        manifold = getattr(self.weight, "manifold", None)
        return super().extra_repr() + ("" if manifold is None else f", {manifold.extra_repr()}")
