"""Keeps our weights on their manifolds under any other optimizer, through torch's global step hooks.

Before the step, the optimizer is given the Riemannian gradient at x. It moves the weight to y. After the
step, the weight becomes retr(x, proju(x, y − x)), and gets its own `.grad` back. Importing this module
registers the hooks.
"""

import weakref
from collections.abc import Callable
from typing import Any

import geoopt
import torch
from geoopt.optim.mixin import OptimMixin
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from quotorch._geometry import averages, refusals  # noqa: F401
from quotorch._geometry.held_weight import HeldWeight
from quotorch._geometry.parameters import has_manifold, name_of
from quotorch._geometry.weights import is_constrained
from quotorch._torch.internals import any_autocast_is_enabled, outside_the_compiler
from quotorch._torch.precision import no_autocast

Group = dict[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# These add their weight decay to the gradient, unless they are told to decouple it.
_COUPLED = (
    *(optim.SGD, optim.ASGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),
)
_ROWS_ALONE = (optim.SparseAdam, optim.Adagrad, optim.SGD)  # without momentum, they move only the rows used
_ATTRIBUTE = "_quotorch_weights"  # of an optimizer that holds some

# The steps that have begun. One that raised an exception stays here, as torch then runs no hook after it.
UNFINISHED: set[weakref.ref["HeldWeights"]] = set()


class ManifoldAware:
    """The base of our own optimizers, which the hooks leave alone."""


def take_over(weights: list[Tensor]) -> None:
    """Call off any unfinished step of these weights: one that raised, or that of a wrapping optimizer."""
    ids = set(map(id, weights))
    for holder in filter(None, [reference() for reference in UNFINISHED]):
        for held, _ in holder.weights:
            if id(held.parameter) in ids:
                held.call_off()
        if all(held.before is None for held, _ in holder.weights):
            UNFINISHED.discard(holder.reference)


class HeldWeights:
    """The constrained weights that one optimizer moves itself, each with its group."""

    def __init__(self, optimizer: Optimizer, signature: list[Any], *, is_eager: bool) -> None:
        self.signature, self.is_eager = signature, is_eager
        self.reference = weakref.ref(self, UNFINISHED.discard)
        hash(self.reference)  # or it could not be looked up once it is dead
        inner = _inner_optimizers(optimizer)
        delegated = {id(one) for other in inner for group in other.param_groups for one in group["params"]}
        # geoopt's optimizers look for the class ManifoldParameter, which FSDP2 and torch.compile hide.
        known = geoopt.ManifoldParameter if is_eager and isinstance(optimizer, OptimMixin) else ()
        every = [(one, group) for group in optimizer.param_groups for one in group["params"]]
        self.constrained = [one for one, _ in every if is_constrained(one)]
        self.weights = [
            (HeldWeight(one, may_be_stepped_elsewhere=bool(inner)), group)
            for one, group in {id(one): (one, group) for one, group in every}.values()
            if is_constrained(one) and id(one) not in delegated and not isinstance(one, known)
        ]
        for held, group in self.weights:
            _refuse_what_cannot_work(optimizer, held.parameter, group)
        kind = type(optimizer)
        self.is_coupled, self.moves_rows_alone = issubclass(kind, _COUPLED), kind in _ROWS_ALONE
        # A subclass's `step` may call that of its base, and torch then runs the hooks for both.
        self.may_reenter = sum("step" in vars(base) for base in kind.__mro__ if base is not Optimizer) > 1

    def begin(self, optimizer: Optimizer, *, has_gradients: bool) -> None:
        is_reentered = self.may_reenter and any(held.has_converted for held, _ in self.weights)
        if UNFINISHED and not is_reentered:
            take_over([held.parameter for held, _ in self.weights])
        UNFINISHED.add(self.reference)
        for held, group in self.weights:
            if not has_gradients or held.parameter.grad is not None:
                only_rows = has_gradients and self.moves_rows_alone and not group.get("momentum")
                held.begin(group.get("lr", 1.0), only_rows=only_rows)
        if has_gradients:
            self.convert_gradients(optimizer)

    def convert_gradients(self, optimizer: Optimizer) -> None:
        scale = vars(optimizer).get("grad_scale")  # GradScaler sets this on a fused optimizer
        for held, group in self.weights:
            if held.before is not None and held.parameter.grad is not None and not held.has_converted:
                is_coupled = self.is_coupled and not group.get("decoupled_weight_decay")
                decay = float(group.get("weight_decay", 0.0)) if is_coupled else 0.0
                held.convert_gradient(-decay if group.get("maximize") else decay, scale)

    def end(self, optimizer: Optimizer) -> None:
        scale, skipped = vars(optimizer).get("grad_scale"), vars(optimizer).get("found_inf")
        for held, _ in self.weights:
            held.end(scale, skipped)
        UNFINISHED.discard(self.reference)

    def run(self, method: Callable[..., None], optimizer: Optimizer, **options: Any) -> None:
        """Run one of these methods without autograd or autocast."""
        with torch.set_grad_enabled(False):
            if not (self.weights and any_autocast_is_enabled()):
                return method(optimizer, **options)
            with no_autocast(self.weights[0][0].parameter.device):
                return method(optimizer, **options)

    def wrapped(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        """The closure computes the gradients within the step, so they are converted after it."""

        @outside_the_compiler
        def converting(*args: Any, **kwargs: Any) -> Any:
            for held, _ in self.weights:
                held.give_gradient_back()
            loss = closure(*args, **kwargs)
            refusals.check_step(optimizer, self.constrained)
            self.run(self.convert_gradients, optimizer)
            return loss

        return converting


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    if isinstance(optimizer, ManifoldAware):
        return None
    if torch.compiler.is_compiling():
        return _begin_uncompiled(optimizer, args, kwargs, is_eager=False) if _holds_ours(optimizer) else None
    return _begin(optimizer, args, kwargs, is_eager=True)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _end(optimizer)
    elif not isinstance(optimizer, ManifoldAware) and _holds_ours(optimizer):
        _end_uncompiled(optimizer)


def _holds_ours(optimizer: Optimizer) -> bool:
    return any(is_constrained(one) for group in optimizer.param_groups for one in group["params"])


def _begin(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_eager: bool
) -> Arguments | None:
    signature = [
        (id(one), id(group), one.manifold, one.dtype, one.requires_grad)
        for group in optimizer.param_groups
        for one in filter(has_manifold, group["params"])
    ]
    refusals.check_loaded_state(optimizer)
    holder = vars(optimizer).get(_ATTRIBUTE)
    if holder is None or holder.signature != signature or holder.is_eager != is_eager:
        vars(optimizer).pop(_ATTRIBUTE, None)
        if not (signature and _holds_ours(optimizer)) and not refusals.has_watched_weights(optimizer):
            refusals.check_copies(optimizer)
            return None
        take_over([held.parameter for held, _ in holder.weights] if holder else [])
        holder = vars(optimizer)[_ATTRIBUTE] = HeldWeights(optimizer, signature, is_eager=is_eager)
    refusals.check_step(optimizer, holder.constrained)
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    holder.run(holder.begin, optimizer, has_gradients=not callable(closure))
    if not callable(closure):
        return None
    if "closure" in kwargs:
        return args, kwargs | {"closure": holder.wrapped(closure, optimizer)}
    return (optimizer, holder.wrapped(closure, optimizer), *args[2:]), kwargs


def _end(optimizer: Optimizer) -> None:
    if (holder := vars(optimizer).get(_ATTRIBUTE)) is not None:
        holder.run(holder.end, optimizer)


_begin_uncompiled, _end_uncompiled = outside_the_compiler(_begin), outside_the_compiler(_end)


def _refuse_what_cannot_work(optimizer: Optimizer, weight: Any, group: Group) -> None:
    name = name_of(weight, weight.manifold)
    if isinstance(optimizer, optim.LBFGS):
        raise ValueError(
            f"torch.optim.LBFGS searches off the manifold of {name}: use "
            "`quotorch.optim.minimize(cost, parameters)`, which is L-BFGS on manifolds"
        )
    if group.get("differentiable"):
        raise ValueError(
            f"differentiable=True is not supported for {name}, which moves in place: differentiate through "
            "the manifold's `egrad2rgrad` and `retr` instead"
        )


def _inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that it wraps, and which step their own weights."""
    found: list[Any] = []
    for value in vars(optimizer).values():
        found += (
            value.values()
            if isinstance(value, dict)
            else value
            if isinstance(value, list | tuple)
            else [value]
        )
    return [one for one in found if isinstance(one, Optimizer) and one is not optimizer]


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
