"""The certificate holds for a convex function of X = LLᵀ. These checks refuse what is seen not to be one."""

import math

import torch
from torch import Tensor

from quotorch.optim._psd.domain import Domain
from quotorch.optim._psd.objective import Function, value_and_gradient


def spot_check(function: Function, A: Tensor, B: Tensor, domain: Domain, *, name: str) -> None:
    """Check the cost, or a weighted sum of the equalities, at two feasible factors and between them."""
    (first, at_first), (second, at_second) = value_and_gradient(function, A), value_and_gradient(function, B)
    terms = (at_first.norm() * A.norm() + at_second.norm() * B.norm()).item()
    if not math.isfinite(first + second + terms):
        raise ValueError(
            f"{name} or its gradient is not finite at a factor of {B.shape[1]} columns: it must be smooth, "
            "and finite at low rank too. For a term like log det X, give a `start` with n columns"
        )
    eps = torch.finfo(function(A).dtype).eps
    eps = max(eps, torch.finfo(A.dtype).eps)
    rounding = math.sqrt(eps) * terms + 100 * eps * (abs(first) + abs(second))
    changed = {
        "its columns are rotated": rotated(A, domain),
        "a column of zeros is appended": torch.nn.functional.pad(A, (0, 1)),
    }
    for change, same in changed.items():
        if not abs(difference := function(same).item() - first) <= rounding:
            raise ValueError(
                f"{name} must be a function of LLᵀ alone, but changes by {difference:.3g} when {change}. Sum "
                "over L's columns and take no mean over them, and use nothing random. For a term like X⁻¹, "
                "give a `start` with n columns"
            )
    excess = function(torch.cat([A, B], 1) / math.sqrt(2)).item() - (first + second) / 2
    if name == "equalities" and not abs(excess) <= rounding:
        raise ValueError("equalities must be linear in X = LLᵀ, and are not: `minimize` takes any others")
    if not excess <= rounding:
        raise ValueError(
            f"the cost is not convex in X = LLᵀ: halfway between two matrices, it is {excess:.3g} above the "
            "mean of its values at them. Nothing can be proved of it, but `minimize` finds a local minimum"
        )


def rotated(U: Tensor, domain: Domain) -> Tensor:
    """Another factor of the same matrix."""
    width = U.shape[1]
    noise = torch.from_numpy(domain.generator.standard_normal((width, width))).to(U)
    return U @ torch.linalg.qr(noise).Q
