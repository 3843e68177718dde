"""Metric-learning losses. They take tensors and labels, hold no geometry, and normalize nothing."""

from quotorch.losses._gathered import GatheredLoss
from quotorch.losses._nca import NCALoss
from quotorch.losses._triplet import TripletLoss

__all__ = ["GatheredLoss", "NCALoss", "TripletLoss"]
