"""Linear layers on the quotient and on the Stiefel manifold."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from quotorch._torch.internals import parameter_dict
from quotorch._torch.precision import off_mps, widest
from quotorch._util.checks import check_count
from quotorch.manifolds import Quotient, Stiefel
from quotorch.nn._layer import ManifoldLayer
from quotorch.nn._pca import principal_directions
from quotorch.nn._stock_parts import stock_parts

Layer = TypeVar("Layer", bound="_ManifoldLinear")


class _ManifoldLinear(ManifoldLayer, torch.nn.Linear):  # type: ignore[misc]
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        super().__init__(in_features, out_features, bias, device, dtype)

    def init_pca_(self: Layer, data: Tensor | np.ndarray) -> Layer:
        """Set the layer, in place, to project on the principal directions of its inputs.

        Args:
            data: Typical inputs, of shape (samples, in_features).

        Returns:
            The layer itself.
        """
        self._start_at(principal_directions(data, self.in_features, self.out_features))
        return self

    def forward(self, input: Tensor) -> Tensor:
        return torch.nn.functional.linear(input, self._scaled_weight(), self.bias)


class QuotientLinear(_ManifoldLinear):
    """A last linear layer on the quotient, for a loss that sees only distances or inner products.

    It maps x to Lᵀx. Its `weight` is Lᵀ, of shape (out_features, in_features) as in `torch.nn.Linear`. It has
    no bias: distances ignore one, and it would break the symmetry that the quotient removes.

    Args:
        in_features: The width of the inputs.
        out_features: The width of the outputs, at most `in_features`.
        metric: The Riemannian metric, as in `quotorch.manifolds.Quotient`.
        device: The parameters' device.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        metric: str = "preconditioned",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, False, device, dtype)
        self._constrain(Quotient(metric=metric), scale=False)


class StiefelLinear(_ManifoldLinear):
    """A linear layer with an orthonormal weight, and a free scale for each output.

    It maps x to S Uᵀx, where S is diagonal. Its `weight` is Uᵀ, of shape (out_features, in_features) as in
    `torch.nn.Linear`. The weight's rows are orthonormal or, in a layer that widens, its columns.

    Args:
        in_features: The width of the inputs.
        out_features: The width of the outputs.
        scale: Train the diagonal of S, as the parameter `scale`. With False, S is the identity, and `scale`
            is None.
        bias: Add a trainable bias.
        retraction: The retraction, as in `quotorch.manifolds.Stiefel`.
        device: The parameters' device.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        scale: bool = True,
        bias: bool = False,
        retraction: str = "qr",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._constrain(Stiefel(retraction=retraction), scale=scale)

    @classmethod
    @torch.no_grad()
    def from_linear(cls, linear: torch.nn.Linear, *, retraction: str = "qr") -> "StiefelLinear":
        """Convert a trained linear layer, and keep all distances and inner products between its outputs.

        With the SVD W = A S Vᵀ of the old weight, the new weight is Vᵀ, the scale is S, and the bias is Aᵀb.

        Args:
            linear: The layer to convert. It is left as it is.
            retraction: The retraction, as in `quotorch.manifolds.Stiefel`.

        Returns:
            A new layer, whose outputs are those of `linear`, rotated.
        """
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"from_linear takes a torch.nn.Linear, not a {type(linear).__name__}")
        parts = stock_parts(linear, dict(parameter_dict(linear).items()) | {"weight": linear.weight})
        weight, bias = parts["weight"], parts.get("bias", linear.bias)
        if not weight.isfinite().all():
            raise ValueError(
                "the layer's weight holds NaN or infinity: convert a checkpoint from before that"
            )
        layer = torch.nn.utils.skip_init(
            cls,
            *weight.shape[::-1],
            bias=linear.bias is not None,
            retraction=retraction,
            device=weight.device,
            dtype=weight.dtype,
        )
        left, singular, right = torch.linalg.svd(widest(off_mps(weight)), full_matrices=False)
        if weight.is_mps:
            left, singular, right = (one.float().to(weight.device) for one in (left, singular, right))
        rank = len(singular)  # a layer that widens gets rows of zeros after these
        layer._start_at(torch.nn.functional.pad(right, (0, 0, 0, len(weight) - rank)))
        layer.scale[:rank] = singular
        if bias is not None:
            bias = widest(bias)
            layer.bias[:rank] = left.T @ bias
            layer.bias[rank : rank + 1] = (bias - left @ (left.T @ bias)).norm()
        return layer.train(linear.training)
