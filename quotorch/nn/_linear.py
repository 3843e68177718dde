"""Linear embedding layers on the two manifolds."""

from typing import TypeVar

import geoopt
import numpy as np
import torch
from torch import Tensor

from quotorch._checks import check_count
from quotorch.manifolds import Quotient, Stiefel
from quotorch.manifolds._weights import WeightManifold
from quotorch.nn._pca import principal_directions

Layer = TypeVar("Layer", bound="_ManifoldLinear")


class _ManifoldLinear(torch.nn.Linear):
    scale: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        manifold: geoopt.Manifold,
        *,
        bias: bool,
        scale: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        super().__init__(in_features, out_features, bias=bias, device=device, dtype=dtype)
        layout = WeightManifold(manifold, self.weight.shape, transposed=out_features <= in_features)
        self.weight = geoopt.ManifoldParameter(self.weight.data, manifold=layout)
        self.register_parameter(
            "scale", torch.nn.Parameter(self.weight.new_empty(out_features)) if scale else None
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw a random orthonormal weight."""
        manifold = getattr(self.weight, "manifold", None)
        if manifold is not None:  # torch's constructor calls this before there is one
            self._start_at(
                manifold.random(self.weight.shape, dtype=self.weight.dtype, device=self.weight.device)
            )

    @torch.no_grad()
    def init_pca_(self: Layer, data: Tensor | np.ndarray) -> Layer:
        """Start as the projection on the principal directions of (samples, in_features) data."""
        self._start_at(principal_directions(data, self.in_features, self.out_features))
        return self

    def _start_at(self, weight: Tensor) -> None:
        self.weight.copy_(weight)
        if self.scale is not None:
            self.scale.fill_(1)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight if self.scale is None else self.scale[:, None] * self.weight
        return torch.nn.functional.linear(input, weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.weight.manifold.extra_repr()}"  # type: ignore[attr-defined]


class QuotientLinear(_ManifoldLinear):
    """x ↦ Lᵀx, for a last layer whose loss sees only distances or inner products.

    ``weight`` is Lᵀ, of shape (out_features, in_features) as in `torch.nn.Linear`. There is no
    bias: distances ignore it, and it would break the symmetry that the quotient removes.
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
        if out_features > in_features:
            raise ValueError(
                f"a quotient layer cannot widen {in_features} to {out_features}: use StiefelLinear"
            )
        manifold = Quotient(metric=metric)
        super().__init__(
            in_features, out_features, manifold, bias=False, scale=False, device=device, dtype=dtype
        )


class StiefelLinear(_ManifoldLinear):
    """x ↦ S Uᵀx, with orthonormal U and a free diagonal S.

    ``weight`` has shape (out_features, in_features) as in `torch.nn.Linear`, and orthonormal rows;
    in a layer that widens, orthonormal columns. ``scale`` is S, or None with ``scale=False``.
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
        manifold = Stiefel(retraction=retraction)
        super().__init__(
            in_features, out_features, manifold, bias=bias, scale=scale, device=device, dtype=dtype
        )
