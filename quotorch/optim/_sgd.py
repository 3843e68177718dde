"""rSGD-M (Roy et al., 2019): m ← Π(ν·m + grad), X ← Retr(−lr·m), where Π projects at X."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from quotorch._util.checks import check_choice
from quotorch.optim._base import Group, Riemannian
from quotorch.optim._point import MovingPoint


class RiemannianSGD(Riemannian, torch.optim.SGD):
    """SGD with momentum for a whole model: constrained weights stay on their manifolds.

    torch's own code moves the plain parameters.

    Args:
        params: The parameters or parameter groups, plain or on any geoopt manifold.
        lr: The learning rate.
        momentum: The share of the last step's direction that is kept.
        dampening: The share of each new gradient that is left out of the momentum.
        weight_decay: The strength of the L2 penalty. It has no effect on an orthonormal weight.
        nesterov: Use Nesterov's momentum.
        gradient: `"riemannian"` follows the gradient of the manifold's metric. On the quotient, that is
            damped and not projected. `"projected"` follows the projected Euclidean gradient, which is the
            update as Roy et al. (2019) print it. On the quotient, that changes LLᵀ as plain SGD does, to
            first order.
        maximize: Maximize the loss.
        foreach: Use torch's multi-tensor code for the plain parameters.
        fused: Use torch's fused kernel for the plain parameters.
        differentiable: Must be False, as points move in place.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        gradient: str = "riemannian",
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        differentiable: bool = False,
    ) -> None:
        self._gradient = gradient
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            fused=fused,
            differentiable=differentiable,
        )

    def add_param_group(self, param_group: Group) -> None:
        if "gradient" not in self.defaults:  # torch's constructor calls this before ours could add a default
            self.defaults["gradient"] = self._gradient
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # a state of torch.optim.SGD has no such key
            group.setdefault("gradient", self.defaults["gradient"])

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_choice("gradient", group["gradient"], ("riemannian", "projected"))

    def _update(self, point: MovingPoint, group: Group) -> None:
        step, momentum, lr = point.step, group["momentum"], point.lr
        projected = group["gradient"] == "projected"
        gradient = step.gradient(point.grad, float(group["weight_decay"]), projected=projected)
        if momentum == 0:
            point.state.setdefault("momentum_buffer", None)  # an empty state means a first step
            step.retract_(step.project_(gradient.clone()), -lr)
            return
        dampened = group["dampening"] != 0 and point.state.get("momentum_buffer") is not None
        velocity = point.vector("momentum_buffer")
        fresh = gradient * (1 - group["dampening"]) if dampened else gradient
        # The compiler refuses a transposed `out`, and fuses these two passes anyway.
        if torch.compiler.is_compiling():
            velocity.mul_(momentum).add_(fresh)
        else:
            torch.add(fresh, velocity, alpha=momentum, out=velocity)
        step.project_(velocity)
        if group["nesterov"]:
            step.retract_(step.project_(gradient.add(velocity, alpha=momentum)), -lr, velocity)
        else:
            step.retract_(velocity, -lr, velocity)
