"""Layers whose weight is a `geoopt.ManifoldParameter`, in torch's own shape."""

from quotorch.nn._linear import QuotientLinear, StiefelLinear

__all__ = ["QuotientLinear", "StiefelLinear"]
