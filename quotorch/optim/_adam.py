"""Adam on a manifold. The first moment is a tangent vector, and the manifold chooses the second's shape."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from quotorch.optim._base import Group, Riemannian
from quotorch.optim._point import MovingPoint


class RiemannianAdam(Riemannian, torch.optim.Adam):
    """Adam for a whole model: constrained weights stay on their manifolds, and torch moves the rest.

    On quotorch's manifolds, each row of an n×p point has one second moment: the mean over its entries. So
    rotating the point rotates its step too, and a step is about as long as torch's at the same `lr`. Other
    manifolds keep the moments that geoopt gives them.

    Args:
        params: The parameters or parameter groups, plain or on any geoopt manifold.
        lr: The learning rate.
        betas: The decay rates of the running first and second moments.
        eps: A small number that is added to the root of the second moment.
        weight_decay: The strength of the L2 penalty. It has no effect on an orthonormal weight.
        amsgrad: Divide by the largest second moment so far, and not by the latest.
        decoupled_weight_decay: Apply the weight decay outside the moments, as AdamW does.
        maximize: Maximize the loss.
        foreach: Use torch's multi-tensor code for the plain parameters.
        fused: Use torch's fused kernel for the plain parameters.
        capturable: Keep the step count on the device, so that a CUDA graph can capture a step.
        differentiable: Must be False, as points move in place.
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

    def _update(self, point: MovingPoint, group: Group) -> None:
        step, decay, decoupled = point.step, group["weight_decay"], group["decoupled_weight_decay"]
        beta1, beta2 = map(float, group["betas"])
        count = point.count_step()
        gradient = step.tangent_gradient(point.grad, 0.0 if decoupled else float(decay))

        # If transport is a projection, the mean may stay unprojected: the `project_` in the last line carries
        # all past gradients to this point at once.
        mean = point.vector("exp_avg").lerp_(gradient, 1 - beta1)
        square = point.second_moment(gradient)
        second = point.moment("exp_avg_sq", square).lerp_(square, 1 - beta2)
        if group["amsgrad"]:
            second = point.moment("max_exp_avg_sq", square).clamp_min_(second)

        spread = (second / (1 - beta2**count)).sqrt_().add_(group["eps"])
        # The gradient's memory is free now. The compiler refuses a transposed `out`, and needs none.
        out = None if torch.compiler.is_compiling() else gradient
        direction = torch.div(mean, spread.mul_(1 - beta1**count), out=out)
        if decoupled and decay != 0:
            direction += step.gradient(torch.zeros_like(direction), float(decay), projected=True)
        step.retract_(step.project_(direction), -point.lr, mean)
