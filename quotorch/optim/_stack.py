"""Small parameters that are alike take their step together, as one batch of points."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]

_MOST_ENTRIES = 2**15  # beyond this, copying a point costs more than the calls that stacking saves
_MOST_ENTRIES_ON_GPU = 2**20


def _alike(parameters: list[Any], states: dict[Tensor, State]) -> list["Stack | Tensor"]:
    kinds: dict[Hashable, list[Tensor]] = {}
    for parameter in parameters:
        kinds.setdefault(_likeness(parameter, states[parameter]) or id(parameter), []).append(parameter)
    return [
        Stack(some, [states[one] for one in some]) if len(some) > 1 else some[0] for some in kinds.values()
    ]


def _likeness(parameter: Any, state: State) -> Hashable:
    """Equal for parameters that can be stacked, and None for one that steps alone."""
    small = parameter.numel() <= (_MOST_ENTRIES if parameter.is_cpu else _MOST_ENTRIES_ON_GPU)
    step = state.get("step")
    if not (small and state and hasattr(type(parameter.manifold), "likeness")):
        return None
    if type(parameter.grad) is not Tensor or parameter.grad.is_sparse or not (step is None or step.is_cpu):
        return None
    kind = parameter.manifold.likeness()
    entries = frozenset((name, getattr(value, "shape", None)) for name, value in state.items())
    return kind and (kind, parameter.shape, parameter.dtype, parameter.device, entries, step and float(step))


class Stack:
    """The stacked state is kept between steps, and each parameter's own state is a view of it."""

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
        self._shared: dict[str, tuple[Tensor, tuple[Tensor, ...]]] = {}
        self._share_state()

    def is_current(self, states: dict[Tensor, State]) -> bool:
        """False once a user or a checkpoint has replaced any of the state, or converted the model."""
        first = self.parameters[0]
        if (first.dtype, first.device) != (self.weights.dtype, self.weights.device):
            return False
        return all(map(operator.is_, self.states, map(states.get, self.parameters))) and all(
            all(map(operator.is_, views, [state.get(name) for state in self.states]))
            for name, (_, views) in self._shared.items()
        )

    def gather(self) -> None:
        torch.stack(self.parameters, out=self.weights)
        torch.stack([parameter.grad for parameter in self.parameters], out=self.grads)

    def scatter(self) -> None:
        torch._foreach_copy_(self.parameters, self._weight_views)
        self._share_state()

    def _share_state(self) -> None:
        for name, value in self.state.items():
            if value is not None and value is not self._shared.get(name, (None,))[0]:
                self._shared[name] = value, value.unbind()
                for state, view in zip(self.states, self._shared[name][1], strict=True):
                    state[name] = view


class Plan:
    """A group's stacks and lone parameters. Sorting them out takes longer than their step, so it is kept."""

    def __init__(self, parameters: list[Any], states: dict[Tensor, State]) -> None:
        self.settled = all(states[parameter] for parameter in parameters)  # a first step is taken alone
        self.identities = _identities(parameters)
        self.members = _alike(parameters, states)

    def serves(self, parameters: list[Any], states: dict[Tensor, State]) -> bool:
        if not self.settled or self.identities != _identities(parameters):
            return False
        return all(member.is_current(states) for member in self.members if isinstance(member, Stack))


def _identities(parameters: list[Any]) -> list[Any]:
    return [(id(parameter), parameter.manifold) for parameter in parameters]
