"""Metric-learning losses. They take tensors and labels, hold no geometry, and normalize nothing."""

from quotorch._util.imports import publish
from quotorch.losses._binomial import BinomialDevianceLoss
from quotorch.losses._centers import Centers
from quotorch.losses._consistency import GraphConsistencyLoss
from quotorch.losses._gathered import GatheredLoss
from quotorch.losses._lmnc import LMNCLoss
from quotorch.losses._nca import NCALoss
from quotorch.losses._npair import NPairLoss
from quotorch.losses._plateau import Plateau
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
publish(__name__, Centers, Plateau)
