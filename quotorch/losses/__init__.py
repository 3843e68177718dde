"""Metric-learning losses. They take tensors and labels, hold no geometry, and normalize nothing."""

from quotorch.losses._binomial import BinomialDevianceLoss
from quotorch.losses._consistency import GraphConsistencyLoss
from quotorch.losses._gathered import GatheredLoss
from quotorch.losses._lmnc import LMNCLoss
from quotorch.losses._nca import NCALoss
from quotorch.losses._npair import NPairLoss
from quotorch.losses._spanning_tree import SpanningTreeLoss
from quotorch.losses._triplet import TripletLoss
from quotorch.losses._wlmnc import WLMNCLoss

__all__ = [
    "BinomialDevianceLoss",
    "GatheredLoss",
    "GraphConsistencyLoss",
    "LMNCLoss",
    "NCALoss",
    "NPairLoss",
    "SpanningTreeLoss",
    "TripletLoss",
    "WLMNCLoss",
]
