"""Grassmann, the rotations and complex points, as parameters of tests."""

from dataclasses import dataclass

import geoopt
import pytest
import torch

import quotorch as qt
from quotorch.manifolds import Grassmann, SpecialOrthogonal, Stiefel


@dataclass
class Kind:
    manifold: geoopt.Manifold
    is_complex: bool = False

    def dtype(self, real=torch.float64):
        return real.to_complex() if self.is_complex else real

    def shape(self, *shape):
        return (*shape[:-1], shape[-2]) if isinstance(self.manifold, SpecialOrthogonal) else shape

    def draw(self, *shape, dtype=torch.float64, device="cpu"):
        """A point and two ambient vectors."""
        options = {"dtype": self.dtype(dtype), "device": device}
        x = self.manifold.random(self.shape(*shape), **options).as_subclass(torch.Tensor)
        return x, *torch.randn(2, *x.shape, **options)

    def layer(self, dtype=torch.float32, **options):
        layer = torch.nn.Linear(*self.shape(7, 3), dtype=self.dtype(dtype), **options)
        return qt.nn.constrain(layer, self.manifold)


KINDS = {
    "grassmann": Kind(Grassmann()),
    "rotations": Kind(SpecialOrthogonal()),
    "complex stiefel": Kind(Stiefel(), True),
    "complex grassmann": Kind(Grassmann(), True),
}
CURVES = {f"complex {name}": Kind(Stiefel(retraction=name), True) for name in ("polar", "cayley")}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
each_retraction = pytest.mark.parametrize("kind", (KINDS | CURVES).values(), ids=KINDS | CURVES)
