"""What any optimizer refuses before it moves a weight, because the step would be wrong in silence."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import geoopt
import torch
from torch import Tensor
from torch.optim import Optimizer

from quotorch._geometry.manifold import unscaled
from quotorch._geometry.parameters import name_of
from quotorch._geometry.point import Point
from quotorch._geometry.weights import WeightManifold, is_constrained

RESTORE_REMEDY = "call `quotorch.nn.restore` or `quotorch.nn.constrain` before you build the optimizer"
_FAR = 0.01  # from the manifold, as a share of the weight's norm. Rounding to bfloat16 is within it.
_CHECKED = "_quotorch_checked"  # on an optimizer: the state that was looked at, which a load replaces
_NAMESAKES = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)

# Layers with checks of their own. Each has `check_step(held_ids)` and `weight_ids()`.
WATCHERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_given: weakref.WeakKeyDictionary[Optimizer, tuple[str, set[int]]] = weakref.WeakKeyDictionary()


def check_step(optimizer: Optimizer, weights: list[Any]) -> None:
    """`weights` are those of the optimizer that lie on a manifold."""
    if not weights:
        check_copies(optimizer)
    is_first = not optimizer.state
    for weight in weights:
        if "loaded_off" in vars(weight.manifold) and weight.grad is not None:
            _refuse_if_far(weight)
        if is_first:
            _refuse_trained_curvature(optimizer, weight)
    if WATCHERS:
        ids = functools.cache(lambda: set(map(id, _held_by(optimizer))))
        for watcher in list(WATCHERS.values()):
            watcher.check_step(ids)


def has_watched_weights(optimizer: Optimizer) -> bool:
    if not WATCHERS:
        return False
    watched = {key for watcher in list(WATCHERS.values()) for key in watcher.weight_ids()}
    return not watched.isdisjoint(map(id, _held_by(optimizer)))


def has_pooled_moments(state: dict[str, Any], parameter: Tensor) -> bool:
    """Whether the state has a second moment for each row of a point, and not one for each entry."""
    moment = state.get("exp_avg_sq", state.get("square_avg"))
    first = state.get("exp_avg", parameter)  # if this differs too, the state is another model's
    return isinstance(moment, Tensor) and moment.shape != parameter.shape == first.shape


def check_loaded_state(optimizer: Optimizer) -> None:
    """torch has no global hook for loading state, so the next step is the first chance to say this."""
    if type(optimizer) in _NAMESAKES and vars(optimizer).get(_CHECKED) is not optimizer.state:
        for parameter, state in optimizer.state.items():
            if isinstance(parameter, Tensor) and has_pooled_moments(state, parameter):
                raise ValueError(
                    f"{type(optimizer).__name__} has loaded the state of a constrained weight of shape "
                    f"{tuple(parameter.shape)}: use the optimizer of quotorch.optim that saved it, and "
                    f"{RESTORE_REMEDY}"
                )
        vars(optimizer)[_CHECKED] = optimizer.state


def _refuse_if_far(weight: Any) -> None:
    point = Point(weight, weight.manifold)
    x = point.as_point(weight.detach())
    try:
        is_near = (point.manifold.projx(x.clone()) - x).norm() <= _FAR * x.norm()
    except ValueError:
        is_near = False
    if not is_near:
        raise ValueError(
            f"{weight.manifold.label} was loaded far off {weight.manifold}, so even a short step would "
            "change the model's outputs: move it to its nearest point with `quotorch.nn.constrain`, or train "
            "it as it is in `quotorch.nn.release(model)`"
        )
    del weight.manifold.loaded_off


def _refuse_trained_curvature(optimizer: Optimizer, weight: Any) -> None:
    manifold = unscaled(Point(weight, weight.manifold).manifold)
    is_learnable = isinstance(manifold, geoopt.Lorentz) and manifold.k.requires_grad
    if is_learnable and any(one is manifold.k for one in _held_by(optimizer)):
        raise ValueError(
            "the optimizer holds the curvature `k` of the Lorentz manifold of "
            f"{name_of(weight, weight.manifold)}, and any change of that leaves every point off it: pass "
            "learnable=False, or use `geoopt.PoincareBall(learnable=True)`"
        )


def check_copies(optimizer: Optimizer) -> None:
    if (given := _given.get(optimizer)) is not None and not given[1].issuperset(map(id, _held_by(optimizer))):
        raise ValueError(
            f"{given[0]} was replaced in the optimizer by a copy without its manifold, as DeepSpeed's ZeRO "
            "and other master weights do, so its constraint would be lost: use DDP or FSDP2"
        )


def _held_by(optimizer: Optimizer) -> Iterator[Tensor]:
    return (one for group in optimizer.param_groups for one in group["params"])


def _noting_weights(add_param_group: Callable[..., None]) -> Callable[..., None]:
    """torch has no hook for this. Without it, no step could tell which weights no optimizer was given."""

    @functools.wraps(add_param_group)
    def wrapper(self: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        every: list[Any] = [] if torch.compiler.is_compiling() else list(_held_by(self))
        for weight in every:
            if isinstance(getattr(weight, "manifold", None), WeightManifold):
                vars(weight.manifold).pop("lacks_optimizer", None)
        _given.pop(self, None)
        if (first := next(filter(is_constrained, every), None)) is not None:
            _given[self] = name_of(first, first.manifold), set(map(id, every))

    return wrapper


Optimizer.add_param_group = _noting_weights(Optimizer.add_param_group)  # type: ignore[method-assign]
