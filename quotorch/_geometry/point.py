"""The one adapter from a parameter to a point of its manifold, for every optimizer and for `minimize`."""

from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.manifold import check_point
from quotorch._geometry.parameters import name_of
from quotorch._geometry.weights import WeightManifold
from quotorch._torch.sharding import is_sharded, whole, write_


class Point:
    """It hides a layer's weight shape, any sharding and 16-bit storage from the manifold."""

    def __init__(self, parameter: Tensor, manifold: Any) -> None:
        self.parameter = parameter
        self.layout = manifold if isinstance(manifold, WeightManifold) else None
        self.manifold = manifold if self.layout is None else manifold.base
        self.dtype = torch.float32 if parameter.itemsize < 4 else parameter.dtype
        self.is_sharded = is_sharded(parameter)

    def as_point(self, weight: Tensor) -> Tensor:
        """A tensor in the parameter's shape as the manifold sees it: a view, where that is possible."""
        if self.is_sharded:  # every rank takes the whole step, and keeps its own part
            weight = whole(weight)
        if weight.is_sparse or weight.dtype != self.dtype:
            weight = weight.to_dense().to(self.dtype)
        return weight if self.layout is None else self.layout.to_matrix(weight)

    def as_weight(self, point: Tensor) -> Tensor:
        return point if self.layout is None else self.layout.from_matrix(point)

    def write(self, x: Tensor) -> None:
        """Make the parameter hold `x`, unless that is a view of it."""
        if self.is_sharded:
            write_(self.parameter, self.as_weight(x), ranks_agree=True)
        elif torch.compiler.is_compiling() or x.data_ptr() != self.parameter.data_ptr():
            self.parameter.copy_(self.as_weight(x))

    def is_on_manifold(self, x: Tensor, *, as_stored: bool = False) -> bool:
        """With `as_stored`, this allows for the rounding of a 16-bit parameter."""
        rounding = 2 * torch.finfo(self.parameter.dtype).eps if as_stored else 0.0
        return check_point(self.manifold, x, atol=max(1e-5, rounding))[0]

    def on_manifold(self, x: Tensor) -> Tensor:
        return x if self.is_on_manifold(x) else self.manifold.projx(x)

    def start_(self, x: Tensor, lr: float | Tensor, *, as_stored: bool = False) -> bool:
        """Move `x` to its nearest point, and return whether it has one.

        Off its manifold, a gradient would be projected wrongly, and momentum would keep that.
        """
        try:
            if not self.is_on_manifold(x, as_stored=as_stored):
                x.copy_(self.manifold.projx(x))
        except ValueError as error:
            # torch's distributed checkpoints build the state by a step of rate 0, before weights are loaded.
            if lr != 0:
                name = name_of(self.parameter, self.layout)
                raise ValueError(f"{name} cannot be trained on {self.manifold}: {error}") from error
            return False
        return True
