"""Layers whose weight lies on a manifold, a way to constrain any other weight, and few-shot networks."""

from quotorch import _geoopt  # noqa: F401
from quotorch.nn._constrain import constrain, rotate
from quotorch.nn._conv import QuotientConv2d, StiefelConv2d
from quotorch.nn._fewshot import ConvNet4, PrototypicalNetwork, RelationNetwork
from quotorch.nn._linear import QuotientLinear, StiefelLinear
from quotorch.nn._release import release
from quotorch.nn._restore import restore

__all__ = [
    "ConvNet4",
    "PrototypicalNetwork",
    "QuotientConv2d",
    "QuotientLinear",
    "RelationNetwork",
    "StiefelConv2d",
    "StiefelLinear",
    "constrain",
    "release",
    "restore",
    "rotate",
]
