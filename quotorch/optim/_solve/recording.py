"""The graph of a cost's gradient at a solution, in a form that outlasts the solve."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from quotorch.optim._solve.batch import Batch, Iterates
from quotorch.optim._solve.start import custom_functions, nodes_of
from quotorch.optim._solve.variables import Variable

# Entrywise functions whose derivative may be infinite or NaN at a finite number.
_WITH_POLES = re.compile(r"(Div|Pow|Log(1p|2|10)?|Xlogy|Sqrt|Rsqrt|Reciprocal|Acos|Asin|Atanh|Atan2)Backward")


class Recorded(Iterates):
    """Iterates whose `gradients` have a graph that starts from `leaves`, and never reaches the parameters.

    It holds copies of all that it saves. So the parameters may be solved again before the backward pass,
    which leaves their `.grad` alone.
    """

    def __init__(self, batch: Batch, x: Tensor, is_solved: Tensor) -> None:
        points = batch.space.split(x)
        batch.write(points)
        self.leaves = [one.detach().as_subclass(Tensor).clone().requires_grad_() for one in batch.parameters]
        saved = _SavedTensors(is_solved)
        with (
            torch.enable_grad(),
            saved_tensors_hooks(saved.pack, saved.unpack),
            contextlib.ExitStack() as stack,
        ):
            for variable, leaf in zip(batch.variables, self.leaves, strict=True):
                stack.enter_context(_computed_from(variable, leaf))
            costs = batch.costs(points)
            saved.keep_nan_for_readers(costs)
            for node in custom_functions(costs):  # only those between a parameter and the cost will run
                stack.callback(node.register_prehook(partial(_refuse_function, node.name())).remove)
            gradients = torch.autograd.grad(
                costs.sum(), self.leaves, create_graph=True, materialize_grads=True
            )
            saved.avoid_poles_where_unused(costs.sum() + sum(one.sum().real for one in gradients))
        gradient = batch.space.join(batch.space.as_points([one.detach() for one in gradients]))
        super().__init__(batch, x, costs.detach().to(x), gradient.where(is_solved, 0))
        self.costs, self.gradients = costs, gradients

    def hessian(self, u: Tensor, which: Tensor) -> Tensor:
        return self.hessian_for(self.leaves, u).where(which, 0)


@contextlib.contextmanager
def _computed_from(variable: Variable, leaf: Tensor) -> Iterator[None]:
    """The cost reads the parameter itself, so for a while that is made a copy of the leaf."""
    parameter = variable.parameter
    try:
        parameter.detach_()
    except RuntimeError:
        raise ValueError(
            f"{variable.name} is a view of another tensor, which differentiable=True cannot take: clone it"
        ) from None
    try:
        parameter.copy_(leaf)
        yield
    finally:
        parameter.detach_().requires_grad_()


class _SavedTensors:
    """A failed problem gets a gradient of zero, and 0·NaN would spoil what it shares with the others.

    So in what the graph saves, such a problem's NaN and infinities become an arbitrary number. Solved
    problems may need theirs: NaN for missing data, and an infinity as a mask or a bound.
    """

    def __init__(self, is_solved: Tensor) -> None:
        self.is_solved, self.has_failures, self.keeps_nan = is_solved, not is_solved.all(), False
        self.is_used: Tensor | None = None  # where the entrywise function that is running has a gradient

    def pack(self, saved: Tensor) -> tuple[Tensor, Tensor]:
        exact = saved.detach().clone()
        may_spoil = exact.layout == torch.strided and (exact.is_floating_point() or exact.is_complex())
        return exact, self._made_finite(exact) if self.has_failures and may_spoil else exact

    def unpack(self, packed: tuple[Tensor, Tensor]) -> Tensor:
        if self.is_used is not None:
            return packed[0].where(self.is_used.sum_to_size(packed[0].shape) > 0, 0.5)
        return packed[0] if self.keeps_nan else packed[1]

    def keep_nan_for_readers(self, costs: Tensor) -> None:
        """`nan_to_num`, `nansum`, `fmax` and the like look for NaN in the backward pass, and spread none."""
        for node in nodes_of(costs) if self.has_failures else ():
            if node.name().startswith(("Nan", "Fmax", "Fmin")):
                node.register_prehook(lambda *_: setattr(self, "keeps_nan", True))
                node.register_hook(lambda *_: setattr(self, "keeps_nan", False))

    def avoid_poles_where_unused(self, output: Tensor) -> None:
        """A gradient of zero would become 0/0 there."""
        for node in nodes_of(output) if self.has_failures else ():
            if _WITH_POLES.match(node.name()):
                node.register_prehook(lambda g: setattr(self, "is_used", None if g[0] is None else g[0] != 0))
                node.register_hook(lambda *_: setattr(self, "is_used", None))

    def _made_finite(self, saved: Tensor) -> Tensor:
        is_bad, is_solved = saved.isnan(), self.is_solved.to(saved.device)
        if saved.numel() and saved.dim() and len(saved) % len(is_solved) == 0:  # it may run over the problems
            for sign in (saved.real > 0, saved.real <= 0):
                is_infinite = saved.isinf() & sign
                is_bad |= is_infinite & ~(is_infinite.reshape(len(is_solved), -1) & is_solved).any()
        return saved.masked_fill(is_bad, 0.5)


def _refuse_function(name: str, _: Any) -> None:
    raise ValueError(
        f"the cost applies an `autograd.Function` to a parameter ({name}), and its second derivatives may be "
        "missing with no error: for differentiable=True, write that part in plain torch operations"
    )
