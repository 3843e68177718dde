"""How to find a parameter's manifold.

It is read from the attribute, and not by `isinstance`: a sharded weight is no `geoopt.ManifoldParameter`,
and `torch.compile` sees any `ManifoldParameter` as a plain `Parameter`.
"""

import geoopt
from torch import Tensor


def manifold_of(parameter: object) -> geoopt.Manifold | None:
    return getattr(parameter, "manifold", None)


def has_manifold(parameter: object) -> bool:
    return getattr(parameter, "manifold", None) is not None


def label_of(manifold: object, default: str) -> str:
    """What messages call a weight. The manifold of a constrained layer's weight knows its name."""
    return getattr(manifold, "label", default)


def name_of(parameter: Tensor, manifold: object) -> str:
    return label_of(manifold, f"a parameter of shape {tuple(parameter.shape)}")
