"""A user's loss as a repeatable function of one weight, which leaves their model as it was."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from quotorch._geometry.parameters import manifold_of
from quotorch._torch.sharding import is_sharded
from quotorch._util.checks import check_count
from quotorch.verify._check import CHECKED_DTYPES
from quotorch.verify._state import seeded

Loss = Callable[[Any], Tensor]


class _WithLoss(Module):
    def __init__(self, model: Module, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self.loss = lambda: loss(model)  # wrapped, so that a loss that is a module adds no parameters here

    def forward(self) -> Tensor:
        return self.loss()


class Objective:
    """`loss(subject)`, with the parameter `name` of a model, or a lone tensor, as the variable."""

    def __init__(self, subject: Module | Tensor, loss: Loss, name: str, seed: int) -> None:
        self.subject, self.loss, self.name, self.seed = subject, loss, name, seed
        weight = subject if isinstance(subject, Tensor) else subject.get_parameter(name)
        if is_sharded(weight) or weight.is_meta:
            raise ValueError(f"{name} is sharded or on the meta device: check the whole model, on one device")
        if weight.dtype not in CHECKED_DTYPES:
            raise ValueError(f"{name} has dtype {weight.dtype}: check a float32 or float64 copy")
        self.manifold = manifold_of(weight)
        self.x = weight.detach().as_subclass(Tensor).clone()

    def value(self, x: Tensor) -> float:
        with torch.no_grad():
            return float(self.evaluate(x))

    def gradient(self, x: Tensor) -> Tensor:
        """The Euclidean gradient: zero if autograd finds no path from the weight to the loss."""
        with torch.enable_grad(), seeded(self.seed, x.device):  # the backward pass runs users' code too
            x = x.clone().requires_grad_()
            value = self.evaluate(x)
            (gradient,) = torch.autograd.grad(value, x, allow_unused=True) if value.requires_grad else (None,)
        return torch.zeros_like(x) if gradient is None else gradient.to_dense()

    def evaluate(self, x: Tensor) -> Tensor:
        # Each call has the same dropout masks, and fresh copies for batch norm and the like to write into.
        if isinstance(self.subject, Tensor):
            with seeded(self.seed, x.device):
                value = self.loss(x.clone())
        else:
            whole = _WithLoss(self.subject, self.loss)
            own = self.subject.get_parameter(self.name)
            state = {
                key: x.clone() if one is own else one.detach().clone()
                for key, one in (*whole.named_parameters(), *whole.named_buffers())
            }
            with seeded(self.seed, *(one.device for one in state.values())):
                value = torch.func.functional_call(whole, state)
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ValueError(f"the loss gave {got}: return a tensor with one number")
        if value.is_complex():
            raise ValueError("the loss is a complex number: return its `.real` part or its `.abs()`")
        return value.reshape(())


def objectives(
    subject: Module | Tensor,
    loss: Loss,
    weight: Module | str | None,
    seed: int,
    default: Callable[[Module], list[str]],
) -> list[Objective]:
    """An objective for the weight that `weight` names or, without that, for each that `default` lists."""
    if not isinstance(subject, Module | Tensor):
        raise TypeError(f"the first argument is a {type(subject).__name__}: give a model or a tensor")
    if not callable(loss):
        raise TypeError(f"loss is a {type(loss).__name__}: give a function of the model or the tensor")
    check_count("seed", seed, least=0)
    if isinstance(subject, Tensor):
        if weight is not None:
            raise ValueError("weight= chooses among a model's parameters: leave it out for a tensor")
        return [Objective(subject, loss, "x", seed)]
    names = default(subject) if weight is None else [_name_of(subject, weight)]
    if not names:
        raise ValueError("the model has no weight to check by default: name one with weight=")
    return [Objective(subject, loss, name, seed) for name in names]


def _name_of(model: Module, weight: Module | str) -> str:
    known = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in known.items():
        if isinstance(weight, str):
            if name in (weight, f"{weight}.weight"):
                return name
        elif parameter is getattr(weight, "weight", weight):
            return name
    listed = ", ".join(list(known)[-8:])
    raise ValueError(f"weight {weight!r} is not in the model: give a layer or a name, such as {listed}")
