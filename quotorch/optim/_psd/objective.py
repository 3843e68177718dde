"""The user's cost f and equalities h as functions of U, and the Lagrangian f + yᵀh with its penalty."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quotorch.optim._psd.domain import Domain
from quotorch.optim._psd.sparse import KeptTransposes

Function = Callable[[Tensor], Tensor]


class Objective:
    """It holds the `multipliers` y, and the `weights` w of the penalty Σ wᵢhᵢ²/2."""

    def __init__(self, cost: Function, equalities: Callable[[Tensor], Any] | None, domain: Domain) -> None:
        self.user_cost, self.user_equalities, self.domain = cost, equalities, domain
        self.transposes = KeptTransposes()
        self.multipliers = self.weights = domain.like.new_zeros(0)

    def cost(self, U: Tensor) -> Tensor:
        with self.transposes:
            value = self.user_cost(U * self.domain.scale)
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()):
            raise ValueError("the cost must return one real number as a tensor, without `.item()`")
        return value.reshape(())

    def equalities(self, U: Tensor) -> Tensor:
        """All of them, as one vector."""
        if self.user_equalities is None:
            return U.new_zeros(0)
        with self.transposes:
            answer = self.user_equalities(U * self.domain.scale)
        parts = answer if isinstance(answer, list | tuple) else [answer]
        if not (parts and all(isinstance(one, Tensor) and one.is_floating_point() for one in parts)):
            raise ValueError(
                "equalities must return a tensor of floats, or a list of them: give what must be zero, as in "
                "`L[0] @ L[1] - 0.5`"
            )
        return torch.cat([one.flatten().to(U) for one in parts])

    def lagrangian(self, U: Tensor) -> Tensor:
        return self.cost(U) + self.multipliers @ self.equalities(U) if len(self.weights) else self.cost(U)

    def penalized(self, U: Tensor) -> Tensor:
        if not len(self.weights):
            return self.cost(U)
        h = self.equalities(U)
        return self.cost(U) + h @ torch.addcmul(self.multipliers, self.weights, h, value=0.5)


def value_and_gradient(function: Function, U: Tensor) -> tuple[float, Tensor]:
    with torch.enable_grad():
        value = function(U := U.detach().requires_grad_())
    if not value.requires_grad:
        raise ValueError(
            "autograd sees no dependence on L: compute from L without `.detach()`, `.data` or NumPy"
        )
    return value.item(), torch.autograd.grad(value, U, materialize_grads=True)[0]
