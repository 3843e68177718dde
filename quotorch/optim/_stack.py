"""Stacks small parameters of the same shape and manifold, so that they take their step as one batch."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.weights import stacking_key
from quotorch._torch.internals import copy_each_

State = dict[str, Any]

_MOST_ENTRIES = 2**15  # beyond this, copying a point costs more than the calls that stacking saves
_MOST_ENTRIES_ON_GPU = 2**20
_MOST_STACKED_ON_CPU = 2**19  # a larger stack falls out of the cache between the parts of a step


def _stacked(parameters: list[Any], states: dict[Tensor, State]) -> list["Stack | Tensor"]:
    kinds: dict[Hashable, list[Tensor]] = {}
    for parameter in dict.fromkeys(parameters):  # torch lets a group list one twice
        kinds.setdefault(_batch_key(parameter, states[parameter]) or id(parameter), []).append(parameter)
    batches = (some for kind in kinds.values() for some in _batches(kind))
    return [Stack(some, [states[one] for one in some]) if len(some) > 1 else some[0] for some in batches]


def _batches(kind: list[Tensor]) -> list[list[Tensor]]:
    if len(kind) == 1 or not kind[0].is_cpu:
        return [kind]
    size = _MOST_STACKED_ON_CPU // max(1, kind[0].numel())
    return [kind[start : start + size] for start in range(0, len(kind), size)]


def _batch_key(parameter: Any, state: State) -> Hashable:
    """A key that is equal for parameters that can be stacked, or None for one that must step alone."""
    small = parameter.numel() <= (_MOST_ENTRIES if parameter.is_cpu else _MOST_ENTRIES_ON_GPU)
    step = state.get("step")
    if not (small and state):
        return None
    if type(parameter.grad) is not Tensor or parameter.grad.is_sparse or not (step is None or step.is_cpu):
        return None
    kind = stacking_key(parameter.manifold)
    entries = frozenset((name, getattr(value, "shape", None)) for name, value in state.items())
    return kind and (kind, parameter.shape, parameter.dtype, parameter.device, entries, step and float(step))


class _Shared:
    """One stacked entry of the optimizer's state, and each parameter's view of it."""

    def __init__(self, whole: Tensor) -> None:
        self.whole, self.views = whole, whole.unbind()
        self.addresses = list(map(Tensor.data_ptr, self.views))

    def is_held_by(self, values: list[Any]) -> bool:
        # Compare addresses too: assigning to `.data` keeps the tensor object, but replaces its memory.
        return all(map(operator.is_, self.views, values)) and self.addresses == list(
            map(Tensor.data_ptr, values)
        )


class Stack:
    """Parameters that step as one batch. Their state stays stacked, and each one's own is a view of that."""

    def __init__(self, parameters: list[Any], states: list[State]) -> None:
        self.parameters, self.states = parameters, states
        self.manifold = parameters[0].manifold
        self.state: State = {
            name: None if value is None else torch.stack([state[name] for state in states])
            for name, value in states[0].items()
        }
        self.weights = torch.stack(parameters)
        self.grads = torch.empty_like(self.weights)
        self._weight_views = self.weights.unbind()
        self._shared: dict[str, _Shared] = {}
        self._share_state()

    def is_current(self, states: dict[Tensor, State]) -> bool:
        """False once a user or a checkpoint has replaced or reset any state, or converted the model."""
        first = self.parameters[0]
        if (first.dtype, first.device) != (self.weights.dtype, self.weights.device):
            return False
        if "step" in self._shared and len(set(self.state["step"].tolist())) > 1:
            return False
        return all(map(operator.is_, self.states, map(states.get, self.parameters))) and all(
            shared.is_held_by([state.get(name) for state in self.states])
            for name, shared in self._shared.items()
        )

    def dissolve(self) -> None:
        """Copy the state that is still a view. A view would keep the whole stack's memory alive."""
        for name, shared in self._shared.items():
            for state, view in zip(self.states, shared.views, strict=True):
                if state.get(name) is view:
                    state[name] = view.clone()

    def gather(self) -> None:
        torch.stack(self.parameters, out=self.weights)
        torch.stack([parameter.grad for parameter in self.parameters], out=self.grads)

    def scatter(self) -> None:
        copy_each_(self.parameters, self._weight_views)
        self._share_state()

    def _share_state(self) -> None:
        for name, value in self.state.items():
            if value is not None and (name not in self._shared or value is not self._shared[name].whole):
                self._shared[name] = _Shared(value)
                for state, view in zip(self.states, self._shared[name].views, strict=True):
                    state[name] = view


class Plan:
    """Which parameters of a group are stacked, and which step alone.

    Working that out takes longer than a step, so the plan is kept until something changes.
    """

    def __init__(self) -> None:
        self.settled = False
        self.identities: list[Any] = []
        self.members: list[Stack | Tensor] = []

    def update(self, parameters: list[Any], states: dict[Tensor, State]) -> None:
        stacks = [member for member in self.members if isinstance(member, Stack)]
        # The count of a manifold's attributes grows when a method is overridden on it.
        identities = [(id(one), one.manifold, len(vars(one.manifold))) for one in parameters]
        if (
            self.settled
            and self.identities == identities
            and all(stack.is_current(states) for stack in stacks)
        ):
            return
        # A parameter's first step is never stacked.
        self.settled = all(states[parameter] for parameter in parameters)
        self.identities, self.members = identities, _stacked(parameters, states)
        for stack in stacks:
            stack.dissolve()
