"""Changing a factor's rank."""

import math

import torch
from torch import Tensor

from quotorch.optim._psd.domain import Domain
from quotorch.optim._psd.objective import Function, value_and_gradient

_MOST_HALVINGS = 60


def principal_columns(U: Tensor, domain: Domain, most: int) -> Tensor:
    """Up to `most` orthogonal columns for the same matrix, the longest first, and none lost in rounding."""
    left, lengths, _ = torch.linalg.svd(U, full_matrices=False)
    rank = int((lengths > 100 * torch.finfo(U.dtype).eps * lengths[0]).sum())
    return domain.nearest((left * lengths)[:, : min(max(rank, domain.block), most)])


def without_idle_columns(function: Function, U: Tensor, domain: Domain, rise: float) -> Tensor:
    """Drop principal columns that have little weight, unless that raises the function by more than `rise`."""
    weights, value = U.square().sum(0), function(U)
    if domain.trace is None and function(zero := torch.zeros_like(U[:, :1])) <= value:
        return zero
    for threshold in (1e-4, 1e-6, 1e-8):
        rank = max(int((weights > threshold * weights[0]).sum()), domain.block)
        if rank < len(weights) and function(fewer := domain.nearest(U[:, :rank])) <= value + rise:
            return fewer
    return U


def with_new_columns(function: Function, U: Tensor, domain: Domain, V: Tensor) -> Tensor:
    """Append the directions V, halved until the function still falls along them."""
    length = U.norm().item() / math.sqrt(U.shape[1]) or 1.0
    for _ in range(_MOST_HALVINGS):
        wider = domain.nearest(torch.cat([U, length * V], 1))
        GU = value_and_gradient(function, wider)[1] / 2
        slopes = ((GU - domain.multiplier_term(wider, GU)(wider)) * wider).sum(0)
        if slopes[U.shape[1] :].sum() <= 0:
            break
        length /= 2
    return wider
