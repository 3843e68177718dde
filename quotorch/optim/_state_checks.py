"""Notices optimizer state that was saved for a constrained weight, and is loaded for a plain one."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from quotorch._geometry.parameters import has_manifold, manifold_of, name_of
from quotorch._geometry.refusals import RESTORE_REMEDY, has_pooled_moments

# An attribute of the state dict, which `torch.save` keeps. As a key, it would be missing from the distributed
# checkpoints that were saved without it, and torch would refuse those.
_ATTRIBUTE = "constraints"


def with_constraints(state_dict: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """The state dict, with a description of each constrained weight under that weight's number."""
    described = {
        index: f"{_name(parameter)} on {parameter.manifold.name}"
        for index, parameter in numbered(state_dict, optimizer)
        if has_manifold(parameter)
    }
    if described:
        state_dict = OrderedDict(state_dict)
        setattr(state_dict, _ATTRIBUTE, described)
    return state_dict


def check_constraints(
    state_dict: dict[str, Any], optimizer: Optimizer, *, described_in: dict[str, Any]
) -> None:
    """Refuse the state if the next step would fail on it, and else warn."""
    sizes = [
        [len(group["params"]) for group in one]
        for one in (state_dict["param_groups"], optimizer.param_groups)
    ]
    # A hook may have renumbered the parameters. If as many are constrained as were, none is lost.
    described = getattr(described_in, _ATTRIBUTE, {})
    if sum(has_manifold(one) for _, one in numbered(state_dict, optimizer)) >= len(described):
        described = {}
    if sizes[0] != sizes[1]:
        if described and not any(has_manifold(one) for _, one in numbered(state_dict, optimizer)):
            raise ValueError(_message(list(described.values())))
        return  # torch says so
    lost, fatal = [], False
    for index, parameter in numbered(state_dict, optimizer):
        if not has_manifold(parameter):
            # Where the description is missing, the second moments tell.
            pooled = has_pooled_moments(state_dict["state"].get(index, {}), parameter)
            if pooled or index in described:
                lost.append(described.get(index, _name(parameter)))
                fatal = fatal or pooled
    if fatal:
        raise ValueError(_message(lost))
    if lost:
        warnings.warn(_message(lost), stacklevel=6)


def numbered(state_dict: dict[str, Any], optimizer: Optimizer) -> Iterator[tuple[Any, Any]]:
    indices = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
    return zip(
        indices, chain.from_iterable(group["params"] for group in optimizer.param_groups), strict=False
    )


def _name(parameter: Tensor) -> str:
    return name_of(parameter, manifold_of(parameter))


def _message(lost: list[str]) -> str:
    others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
    return f"this optimizer state was saved for {lost[0]}{others}, whose constraint is lost: {RESTORE_REMEDY}"
