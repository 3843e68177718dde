"""What the linear and convolutional layers share."""

import functools
from typing import TYPE_CHECKING, Any

import geoopt
import torch
from torch import Tensor, nn

from quotorch._geometry.parameters import manifold_of
from quotorch._torch.internals import parameter_dict, turn_off_fused_inference
from quotorch._torch.sharding import write_
from quotorch.nn._layout import describe, layout_of
from quotorch.nn._owned_parameters import own


class ManifoldLayer(nn.Module):
    """Gives a stock layer a weight on a manifold, and an optional scale for each output.

    List it before the stock layer among a class's bases.
    """

    if TYPE_CHECKING:  # hidden at run time, or TorchScript would try to compile these annotations
        weight: Tensor
        bias: Tensor | None
        scale: nn.Parameter | None

    def _constrain(self, manifold: geoopt.Manifold, *, scale: bool) -> None:
        own(self, "weight", layout_of(self, "weight", manifold, describe(self, "weight")))
        self.register_parameter(
            "scale", nn.Parameter(self.weight.new_empty(len(self.weight))) if scale else None
        )
        self.reset_parameters()
        _watch_parents()

    def reset_parameters(self) -> None:
        """Draw a random orthonormal weight, and set the scale to 1 and the bias to 0."""
        weight = self.weight
        manifold = manifold_of(weight)
        if manifold is not None:  # torch's constructor calls this before there is one
            self._start_at(manifold.random(weight.shape, dtype=weight.dtype, device=weight.device).detach())

    @torch.no_grad()
    def _start_at(self, weight: Tensor) -> None:
        write_(self.weight, weight)
        if (layout := manifold_of(self.weight)) is not None:
            layout.built_empty = self.weight.is_meta
        if self.scale is not None:
            self.scale.fill_(1)
        if self.bias is not None:
            self.bias.zero_()

    def _scaled_weight(self) -> Tensor:
        weight = self.weight
        if self.scale is not None:
            weight = (self.scale.unsqueeze(1) * weight.flatten(1)).view_as(weight)
        return weight

    @torch.no_grad()
    def _become_stock(self: Any) -> None:
        """Turn this layer into the stock torch layer in place, with its scale folded into its weight."""
        if "weight" not in parameter_dict(self):
            raise ValueError(
                "a constrained layer is pruned or parametrized: remove that first, as torch's docs say"
            )
        if not type(self).__module__.startswith("quotorch."):
            return  # a user's subclass may have a forward of its own
        if self.scale is not None:
            self.weight = nn.Parameter(self._scaled_weight(), self.weight.requires_grad)
        del self.scale
        self.__class__ = nn.Linear if isinstance(self, nn.Linear) else nn.Conv2d

    def extra_repr(self) -> str:
        manifold = manifold_of(self.weight)
        return super().extra_repr() + ("" if manifold is None else f", {manifold.extra_repr()}")


def scale_of(layer: nn.Module) -> nn.Parameter | None:
    return parameter_dict(layer).get("scale") if isinstance(layer, ManifoldLayer) else None


@functools.cache
def _watch_parents() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_keep_scale_in_use)


def _keep_scale_in_use(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """Two of torch's modules read a layer's weight instead of calling the layer, and would miss its scale."""
    if layer is not None and scale_of(layer) is not None:
        if isinstance(parent, nn.MultiheadAttention):
            raise ValueError(
                f"attention never calls its {name}, and would ignore the scale: pass scale=False"
            )
        if isinstance(parent, nn.TransformerEncoderLayer):
            turn_off_fused_inference(parent)
