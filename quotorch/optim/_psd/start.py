"""The first factor."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch.optim._psd.columns import principal_columns
from quotorch.optim._psd.domain import Domain
from quotorch.optim._psd.objective import Objective


def random_start(objective: Objective, max_rank: int) -> Tensor:
    """Somewhat wider than a solution tends to be, as a column too many costs less than a round more.

    The ranks of max-cut's solutions grow about as ∛n. And m equalities that can be met can be met at a rank
    of √(2m) (Barvinok, 1995; Pataki, 1998).
    """
    domain = objective.domain
    at_zero = objective.equalities(domain.like.new_zeros(domain.n, 1))
    spare = max(round(1.5 * domain.groups ** (1 / 3)), 7) + math.isqrt(2 * len(at_zero))
    U = domain.random(min(domain.block + spare, max_rank), 1.0)
    if domain.trace is None and at_zero.any() and len(h := objective.equalities(U)) == len(at_zero):
        U = U * (at_zero.norm() / ((h - at_zero).norm().item() or 1.0)).sqrt()  # they tell X's units
    return U


def given_start(start: Any, domain: Domain, max_rank: int) -> Tensor:
    if not isinstance(start, Tensor | np.ndarray):
        raise TypeError(f"start is a {type(start).__name__}: give a tensor, such as `result.factor`")
    L = torch.as_tensor(start, dtype=domain.like.dtype, device=domain.like.device).detach()
    if L.ndim != 2 or len(L) != domain.n or L.shape[1] < domain.block or not L.isfinite().all():
        raise ValueError(
            f"start has the shape {tuple(L.shape)}: give a finite factor of {domain.n} rows and at least "
            f"{domain.block} columns"
        )
    try:
        return principal_columns(L / domain.scale, domain, max_rank)
    except ValueError as error:
        raise ValueError("start has rows of zeros, or a singular block: add a little noise to it") from error
