"""The graph of a cost's gradient at a solution, in a form that outlasts the solve."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quotorch.optim._solve.batch import Batch, Iterates
from quotorch.optim._solve.start import custom_functions
from quotorch.optim._solve.variables import Variable


class Recorded(Iterates):
    """Iterates whose `gradients` have a graph that starts from `leaves`, and never reaches the parameters.

    It holds copies of all that it saves. So the parameters may be solved again before the backward pass,
    which leaves their `.grad` alone.
    """

    def __init__(self, batch: Batch, x: Tensor, is_solved: Tensor) -> None:
        points = batch.space.split(x)
        batch.write(points)
        self.leaves = [one.detach().as_subclass(Tensor).clone().requires_grad_() for one in batch.parameters]
        keep = partial(_copy_to_keep, None if is_solved.all() else is_solved)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
            with contextlib.ExitStack() as stack:
                for variable, leaf in zip(batch.variables, self.leaves, strict=True):
                    stack.enter_context(_computed_from(variable, leaf))
                costs = batch.costs(points)
                for node in custom_functions(costs):  # only those between a parameter and the cost will run
                    stack.callback(node.register_prehook(partial(_refuse_function, node.name())).remove)
                gradients = torch.autograd.grad(
                    costs.sum(), self.leaves, create_graph=True, materialize_grads=True
                )
        gradient = batch.space.join(batch.space.as_points([one.detach() for one in gradients]))
        super().__init__(batch, x, costs.detach().to(x), gradient.where(is_solved, 0))
        self.gradients = gradients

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
            f"{variable.name} is a view of another tensor, which differentiable=True cannot take: give a clone"
        ) from None
    try:
        parameter.copy_(leaf)
        yield
    finally:
        parameter.detach_().requires_grad_()


def _copy_to_keep(is_solved: Tensor | None, saved: Tensor) -> Tensor:
    """A failed problem gets a gradient of zero, and 0·NaN would spoil what it shares with the others.

    So what is not finite becomes an arbitrary number. Other problems may need their infinities, as in a mask.
    """
    kept = saved.detach().clone()
    if (
        is_solved is None
        or kept.layout != torch.strided
        or not (kept.is_floating_point() or kept.is_complex())
    ):
        return kept
    is_bad = kept.isnan()
    if kept.dim() and len(kept) % len(is_solved) == 0:
        is_bad |= (kept.isinf().reshape(len(is_solved), -1) & ~is_solved.to(kept.device)).view(kept.shape)
    return kept.masked_fill_(is_bad, 0.5)


def _refuse_function(name: str, _: Any) -> None:
    raise ValueError(
        f"the cost applies an `autograd.Function` to a parameter ({name}), and its second derivatives may be "
        "missing with no error: for differentiable=True, write that part in plain torch operations"
    )
