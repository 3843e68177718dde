"""Adam on a manifold: the first moment is a tangent vector, and the manifold shapes the second."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from quotorch.optim._base import Group, Riemannian, tangent_gradient
from quotorch.optim._point import Point


class RiemannianAdam(Riemannian, torch.optim.Adam):
    """Adam with the options of `torch.optim.Adam`; ``decoupled_weight_decay=True`` is AdamW.

    On quotorch's manifolds each row of the n×p point has one second moment, the mean over its
    entries. That commutes with O(p), and a step is about as long as torch's at the same ``lr``.
    Other manifolds keep the moments that geoopt gives them.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
            foreach=foreach,
            fused=fused,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _update(self, point: Point, group: Group) -> None:
        stepper, decay, decoupled = point.stepper, group["weight_decay"], group["decoupled_weight_decay"]
        beta1, beta2 = map(float, group["betas"])
        count = point.count_step()
        gradient = tangent_gradient(point, group, decay=0 if decoupled else decay)

        # Where transport is projection, the closing one carries all past gradients here at once.
        mean = point.vector("exp_avg").lerp_(gradient, 1 - beta1)
        square = stepper.mean_square(gradient)
        second = point.moment("exp_avg_sq", square).lerp_(square, 1 - beta2)
        if group["amsgrad"]:
            second = point.moment("max_exp_avg_sq", square).clamp_min_(second)

        spread = (second / (1 - beta2**count)).sqrt_().add_(group["eps"])
        direction = mean / spread.mul_(1 - beta1**count)
        if decoupled and decay != 0:
            direction += stepper.gradient(torch.zeros_like(direction), decay=float(decay), projected=True)
        stepper.move_(stepper.project_(direction), -point.lr, mean)
