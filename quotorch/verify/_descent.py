"""Whether the optimizers stay at a best point of lower rank, where a quotient's exact geometry explodes."""

from collections.abc import Callable
from functools import partial

import geoopt
import torch
from torch import Tensor

from quotorch._torch.precision import widest
from quotorch.optim import RiemannianAdam, RiemannianRMSprop, RiemannianSGD
from quotorch.verify._check import Measure, SkipError, worst
from quotorch.verify._probe import Probe, noise_like
from quotorch.verify._stepping import as_stepped

_STEPS = 50
_NEGLIGIBLE = 1e-4
_ALLOWED = 10.0  # times the cost under torch.optim
_OPTIMIZERS = {
    "SGD": (RiemannianSGD, torch.optim.SGD, {"lr": 0.01, "momentum": 0.9}),
    "Adam": (RiemannianAdam, torch.optim.Adam, {"lr": 3e-3}),
    "RMSprop": (RiemannianRMSprop, torch.optim.RMSprop, {"lr": 3e-3}),
}


def rank_loss(probe: Probe, x: Tensor) -> Measure:
    """Compare each optimizer's worst cost with that of its torch.optim namesake, from the same start.

    The cost is ‖xxᵀ − ZZᵀ‖²/4 + c·‖x − ZZᵀx‖²/2, where Z has half of x's rank, and the start is near Z. With
    c = 0 the fit is exact. With c = 1 the second term holds the other half of x at zero, as a penalty would.
    """
    probe, x = as_stepped(probe, x)
    if (
        x.dim() < 2
        or not getattr(probe.manifold, "rotates_columns", False)
        or probe.off_manifold(2 * x).residual > 0.1
    ):
        raise SkipError("the manifold's points cannot come near a lower rank")
    frame = torch.linalg.qr(x.reshape(-1, *x.shape[-2:])[0]).Q
    target = frame * (torch.arange(x.shape[-1], device=x.device) < x.shape[-1] // 2)
    start = target + 1e-3 * (frame - target) + 1e-4 * torch.stack([noise_like(frame) for _ in range(2)])
    found = []
    for name, (ours, theirs, options) in _OPTIMIZERS.items():
        point = geoopt.ManifoldParameter(start.clone(), manifold=probe.manifold)
        cost = _worst_cost(point, target, partial(ours, **options))
        plain = _worst_cost(torch.nn.Parameter(start.clone()), target, partial(theirs, **options))
        note = f"{name} reaches a cost of {cost:.1e}, and torch's {plain:.1e}"
        found.append(Measure(cost / max(plain, _NEGLIGIBLE / _ALLOWED), note, _ALLOWED))
    return worst(found)


def _worst_cost(
    point: Tensor, target: Tensor, build: Callable[[list[Tensor]], torch.optim.Optimizer]
) -> float:
    optimizer, z = build([point]), widest(target)
    pulls, costs = z.new_tensor([0.0, 1.0]).view(2, 1, 1), []
    for _ in range(_STEPS):
        x = widest(point.detach())
        gram, overlap = x.mT @ x, z.mT @ x
        inside = z @ overlap
        fit = gram.square().sum() - 2 * overlap.square().sum() + 2 * z.square().sum()
        costs.append(fit / 4 + (pulls * (x - inside).square()).sum() / 2)
        point.grad = (x @ gram - inside + pulls * (x - inside)).to(point.dtype)
        optimizer.step()
    return float(torch.stack(costs).nan_to_num(torch.inf, torch.inf).max())
