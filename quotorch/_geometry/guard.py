"""A warning for any optimizer that would move a constrained weight as if it were a plain one.

Importing this module registers the warning with torch. Both `quotorch.manifolds` and `quotorch.optim` import
it.
"""

import warnings
from typing import Any

import geoopt
import torch
from geoopt.optim.mixin import OptimMixin
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from quotorch._geometry.manifold import Manifold, unscaled
from quotorch._geometry.parameters import label_of, manifold_of
from quotorch._geometry.weights import WeightManifold

_WARNED = "_warned_of_manifolds"  # an attribute that we set on an optimizer, so that it is warned only once
_CHECKED = "_checked_for_lost_manifolds"  # another: the state that was looked at, which a load replaces
_NAMESAKES = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
RESTORE_REMEDY = "call `quotorch.nn.restore` or `quotorch.nn.constrain` before you build the optimizer"


class ManifoldAware:
    """The base of our own optimizers, which need no warning."""


def warn_of_ignored_manifolds(optimizer: Optimizer, *_: Any) -> None:
    if isinstance(optimizer, ManifoldAware) or getattr(optimizer, _WARNED, False):
        return
    if (
        type(optimizer) in _NAMESAKES
        and not torch.compiler.is_compiling()
        and getattr(optimizer, _CHECKED, None) is not optimizer.state
    ):
        _look_for_our_state(optimizer)
    # geoopt's optimizers look for the class ManifoldParameter, which FSDP2 and torch.compile hide.
    knows_class = isinstance(optimizer, OptimMixin) and not torch.compiler.is_compiling()
    ignored = [
        (group, index)
        for group in optimizer.param_groups
        for index, parameter in enumerate(group["params"])
        if _is_constrained(parameter)
        and not (knows_class and isinstance(parameter, geoopt.ManifoldParameter))
    ]
    if ignored:
        # Not a decorator, which would load the compiler as quotorch is imported.
        torch.compiler.disable(_warn)(optimizer, ignored)


def has_pooled_moments(state: dict[str, Any], parameter: Tensor) -> bool:
    """Whether the state has a second moment for each row of a point, and not one for each entry."""
    moment = state.get("exp_avg_sq", state.get("square_avg"))
    first = state.get("exp_avg", parameter)  # if this differs too, the state is another model's
    return isinstance(moment, Tensor) and moment.shape != parameter.shape == first.shape


def _look_for_our_state(optimizer: Optimizer) -> None:
    """torch has no global hook for loading state, so the next step is the first chance to say this."""
    kind = type(optimizer)
    remedy = f"use the optimizer of quotorch.optim that saved it, and {RESTORE_REMEDY}"
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and has_pooled_moments(state, parameter):
            raise ValueError(
                f"{kind.__name__} has loaded the state of a constrained weight of shape "
                f"{tuple(parameter.shape)}: {remedy}"
            )
    setattr(optimizer, _CHECKED, optimizer.state)
    # torch keeps the options that it does not know, and only RiemannianSGD has this one.
    groups = optimizer.param_groups if kind is torch.optim.SGD else []
    ours = [group for group in groups if group.get("gradient") in ("riemannian", "projected")]
    if ours and not any(_is_constrained(one) for group in groups for one in group["params"]):
        warnings.warn(
            "SGD has loaded the state of a RiemannianSGD, and no weight is constrained. If one was when that "
            f"state was saved, its constraint is lost: {remedy}",
            stacklevel=3,
        )


def _is_constrained(parameter: Tensor) -> bool:
    """Whether the parameter trains on a manifold or in a layer of ours. Plain geoopt code gets no warning."""
    return parameter.requires_grad and isinstance(
        unscaled(manifold_of(parameter)), (Manifold, WeightManifold)
    )


def _warn(optimizer: Optimizer, ignored: list[tuple[dict[str, Any], int]]) -> None:
    setattr(optimizer, _WARNED, True)
    if any(isinstance(inner, ManifoldAware) for inner in vars(optimizer).values()):
        return  # it only wraps an optimizer of ours, as ZeroRedundancyOptimizer does
    group, index = ignored[0]
    parameter = group["params"][index]
    name = label_of(parameter.manifold, f"a parameter of shape {tuple(parameter.shape)}")
    if "param_names" in group:
        name = group["param_names"][index]
    others = f" and {len(ignored) - 1} more" if len(ignored) > 1 else ""
    warnings.warn(
        f"{type(optimizer).__name__} ignores the manifold of {name} ({parameter.manifold}){others}, so the "
        "constraint is lost: use quotorch.optim.RiemannianSGD, RiemannianAdam or RiemannianRMSprop, "
        "which take the whole model",
        stacklevel=2,
    )


register_optimizer_step_pre_hook(warn_of_ignored_manifolds)
