"""RMSprop on a manifold, with the second moments of `RiemannianAdam`."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from quotorch.optim._base import Group, Riemannian
from quotorch.optim._point import MovingPoint


class RiemannianRMSprop(Riemannian, torch.optim.RMSprop):
    """RMSprop for a whole model: constrained weights stay on their manifolds, and torch moves the rest.

    As in `RiemannianAdam`, each row of a point on one of quotorch's manifolds has one second moment.

    Args:
        params: The parameters or parameter groups, plain or on any geoopt manifold.
        lr: The learning rate.
        alpha: The decay rate of the running second moment.
        eps: A small number that is added to the root of the second moment.
        weight_decay: The strength of the L2 penalty. It has no effect on an orthonormal weight.
        momentum: The share of the last step's direction that is kept.
        centered: Divide by the gradient's standard deviation, and not by its root mean square.
        maximize: Maximize the loss.
        foreach: Use torch's multi-tensor code for the plain parameters.
        capturable: Keep the step count on the device, so that a CUDA graph can capture a step.
        differentiable: Must be False, as points move in place.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _update(self, point: MovingPoint, group: Group) -> None:
        step, forgetting = point.step, 1 - group["alpha"]
        point.count_step()
        gradient = step.tangent_gradient(point.grad, float(group["weight_decay"]))
        square = point.second_moment(gradient)
        variance = point.moment("square_avg", square).lerp_(square, forgetting)
        carried = []
        if group["centered"]:
            mean = step.project_(point.vector("grad_avg")).lerp_(gradient, forgetting)
            # Transport moves part of the mean from row to row, so a row's variance could come out negative.
            # Hold it at or above the last gradient's own contribution, as a true running variance always is.
            least = point.second_moment(gradient - mean) * forgetting
            variance = torch.maximum(variance - point.second_moment(mean), least)
            carried.append(mean)

        direction = gradient / (variance.sqrt() + group["eps"])
        if group["momentum"] > 0:
            direction = point.vector("momentum_buffer").mul_(group["momentum"]).add_(direction)
            carried.append(direction)
        step.retract_(step.project_(direction), -point.lr, *carried)
