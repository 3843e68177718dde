"""Moves weights to their nearest points, and says when that changes a model much."""

import math
import warnings
from dataclasses import dataclass

import geoopt
import torch
from torch import Tensor, nn

from quotorch._geometry.manifold import Manifold, unscaled
from quotorch._geometry.weights import WeightManifold
from quotorch._torch.precision import widest, working_dtype
from quotorch._torch.sharding import whole, write_
from quotorch.manifolds import Stiefel

_FAR = 0.1  # as a share of the weight's norm
# Looser than a point's own check, so that a checkpoint trained elsewhere raises no false alarm.
_LOAD_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Move:
    """A weight and its nearest point. All are planned before any is made, so an error changes nothing."""

    weight: Tensor
    layout: WeightManifold
    point: Tensor | None = None  # None if the weight stays as it is
    reflected: bool = False

    def make(self) -> None:
        if self.point is not None:
            write_(self.weight, self.point)


@torch.no_grad()
def plan_move(weight: Tensor, layout: WeightManifold) -> Move:
    if weight.is_meta:
        return Move(weight, layout)
    layout.follow(weight)
    layout.moved = 0.0
    start = whole(weight.detach())
    if layout.check_point_on_manifold(_checkable(start, layout)):
        return Move(weight, layout)
    try:
        # In float64, a pretrained layer's nearly dead filters still have a direction.
        ours = isinstance(layout.base, Manifold)
        wide = widest(start) if ours else start.to(working_dtype(start.dtype))
        point = layout.projx(wide.clone()).to(start.dtype)  # some manifolds write into their argument
        if start.itemsize < 4:
            reason = why_off(point, layout)
        else:
            _, reason = layout.check_point_on_manifold(point, explain=True)
    except (ValueError, RuntimeError) as error:
        reason = str(error)
    if reason is not None:
        raise ValueError(f"{layout.label} has no nearest point on {layout}: {reason}")
    layout.moved = float((point - wide).norm() / wide.norm())
    return Move(weight, layout, point, ours and layout.base._is_reflection(layout.to_matrix(wide)))


def refuse_the_boundary(move: Move) -> None:
    """A vector outside the Poincaré ball lands on its boundary, which is infinitely far from the rest."""
    base = unscaled(move.layout.base)
    if move.point is not None and isinstance(base, geoopt.Stereographic):
        lengths = move.layout.to_matrix(widest(whole(move.weight.detach()))).norm(dim=-1)
        if outside := int((lengths.square() * -base.k.detach() > 1.01).sum()):
            raise ValueError(
                f"{outside} of the {lengths.numel()} vectors of {move.layout.label} lie outside the ball, "
                "and would land on its boundary, where they cannot train: start near the origin, as with "
                "`torch.nn.init.normal_(weight, std=1e-3)`"
            )


def _checkable(point: Tensor, layout: WeightManifold) -> Tensor:
    """Our manifolds allow for 16-bit rounding themselves. geoopt's may have no 16-bit kernels."""
    return point if isinstance(layout.base, Manifold) else point.to(working_dtype(point.dtype))


def why_off(weight: Tensor, layout: WeightManifold) -> str | None:
    """Why a stored weight is not on its manifold, or None if it is, up to its rounding."""
    point = whole(weight.detach()).to(layout.place and layout.place[0])  # where the manifold's tensors are
    checked = _checkable(point, layout)
    rounding = 0.0 if checked.dtype == point.dtype else 2 * torch.finfo(point.dtype).eps
    tolerance = _LOAD_TOLERANCE + rounding * max(1.0, float(checked.abs().max()) ** 2)
    fits, reason = layout.check_point_on_manifold(checked, explain=True, atol=tolerance)
    return None if fits else str(reason)


def warn_if_far(moves: list[Move], *, stacklevel: int) -> None:
    if reflected := [move.layout for move in moves if move.reflected]:
        warnings.warn(
            f"{_some(reflected)} has a negative determinant, as a reflection has, so its nearest rotation "
            "reverses one direction: use Stiefel to keep the sign",
            stacklevel=stacklevel,
        )
    far = [move.layout for move in moves if (move.layout.moved or 0) > _FAR and not move.reflected]
    if far:
        far.sort(key=lambda layout: -(layout.moved or 0))
        warnings.warn(
            f"{_some(far)} moved far to reach {far[0].name}, by {'up to ' * (len(far) > 1)}"
            f"{far[0].moved:.0%} of its norm, so a trained model's outputs change. "
            "`quotorch.verify.check_model` lists each move, and `quotorch.nn.rotate` keeps the outputs",
            stacklevel=stacklevel,
        )


def _some(layouts: list[WeightManifold]) -> str:
    return layouts[0].label + (f" (and {len(layouts) - 1} more)" if len(layouts) > 1 else "")


def of_trained_weights(model: nn.Module, moves: list[Move]) -> list[Move]:
    """Without the moves of weights that are as some layer that holds them was built."""
    doubtful = {move.weight: move for move in moves if move.point is not None}
    for layer in model.modules():
        for weight in layer.parameters(recurse=False):
            if weight in doubtful and _looks_untrained(layer, doubtful[weight]):
                del doubtful[weight]
    return list(doubtful.values())


def _looks_untrained(module: nn.Module, move: Move) -> bool:
    """Whether the weight is spread as its constructor draws it. Moving such a weight loses nothing."""
    weight = widest(whole(move.weight.detach())).abs()
    root_mean_square = float(weight.square().mean().sqrt())
    slack = 0.02 + 3 / math.sqrt(weight.numel())  # a small weight's spread varies by chance
    if move.reflected and Stiefel().check_point_on_manifold(
        move.layout.to_matrix(whole(move.weight.detach()))
    ):
        return False
    # Training gives a weight heavier tails than those of the normal distribution, whose kurtosis is 3.
    normal = abs(float((weight / root_mean_square).pow(4).mean()) - 3) < 10 * slack
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return normal and abs(root_mean_square - 1) < slack
    fan_out = weight.numel() / weight.shape[1]
    if (
        isinstance(module, nn.Conv2d)
        and normal
        and abs(root_mean_square * math.sqrt(fan_out / 2) - 1) < slack
    ):
        return True  # He's initialization, which torchvision uses
    bound = weight[0].numel() ** -0.5
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        bound = module.hidden_size**-0.5
    elif isinstance(module, nn.MultiheadAttention):
        bound = math.sqrt(6 / sum(weight.shape))
    return float(weight.max()) <= 1.01 * bound and abs(root_mean_square * math.sqrt(3) / bound - 1) < slack
