"""Layers whose weight is a `geoopt.ManifoldParameter`, in torch's own shape."""

from quotorch.nn._constrain import constrain, release
from quotorch.nn._conv import QuotientConv2d, StiefelConv2d
from quotorch.nn._linear import QuotientLinear, StiefelLinear

__all__ = ["QuotientConv2d", "QuotientLinear", "StiefelConv2d", "StiefelLinear", "constrain", "release"]
