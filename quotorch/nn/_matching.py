"""Finds a model's weights by a name or a pattern."""

import difflib
import fnmatch
import re
from dataclasses import dataclass
from typing import cast

import geoopt
from torch import nn

from quotorch._geometry.weights import WeightManifold
from quotorch._torch.internals import parameter_dict
from quotorch.nn._layout import describe

_MOST_LISTED = 6


@dataclass(frozen=True)
class Match:
    name: str  # in the whole model
    owner: nn.Module
    leaf: str  # the name in its owner

    @property
    def weight(self) -> nn.Parameter:
        return dict(parameter_dict(self.owner).items())[self.leaf]  # this does not count as the model's read

    @property
    def layout(self) -> WeightManifold:
        """The manifold of a weight that is constrained."""
        return cast(geoopt.ManifoldParameter, self.weight).manifold

    def label(self, model: nn.Module) -> str:
        return describe(model, self.leaf) if self.owner is model else f"{self.name} of {type(model).__name__}"


def weights_of(model: nn.Module) -> list[Match]:
    """Every parameter, under each of its names."""
    return [
        Match(f"{path}.{leaf}" if path else leaf, owner, leaf)
        for path, owner in model.named_modules(remove_duplicate=False)
        for leaf, weight in parameter_dict(owner).items()
        if weight is not None
    ]


def without_wrappers(name: str) -> str:
    """The name that a weight had before PEFT wrapped its layer."""
    return re.sub(r"(?<![^.])(base_layer|original_module)\.", "", name)


def of_original(name: str) -> str:
    """The same, but PEFT's trainable copy of a layer gets that layer's name too."""
    return re.sub(r"\.modules_to_save\.[^.]+", "", without_wrappers(name))


def find(model: nn.Module, name: str) -> list[Match]:
    """The floating-point weights that a name or a pattern means. A tied weight is listed once."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"module is a {type(model).__name__}: give a torch.nn.Module")
    if not isinstance(name, str):
        raise TypeError(f"name is {name!r}: give one name or pattern, such as '*.query.weight'")
    every = weights_of(model)
    found = [one for one in every if one.name == name] or [one for one in every if _fits(one.name, name)]
    if not found:
        raise ValueError(f"{type(model).__name__} has no parameter {name!r}: {_remedy(every, name)}")
    distinct: dict[int, Match] = {}
    for one in found:
        if nn.parameter.is_lazy(one.weight):
            raise ValueError(f"{type(one.owner).__name__} has no shape yet: run one forward pass first")
        if not (one.weight.is_floating_point() or one.weight.is_complex()):
            raise ValueError(
                f"{one.label(model)} has dtype {one.weight.dtype}: constrain a floating-point weight"
            )
        distinct.setdefault(id(one.weight), one)
    return list(distinct.values())


def _fits(name: str, pattern: str) -> bool:
    # With the dot, "*.query.weight" also means a `query` at the top.
    spellings = (name, "." + name, of_original(name))
    return any(fnmatch.fnmatchcase(spelling, pattern) for spelling in spellings)


def _remedy(every: list[Match], pattern: str) -> str:
    names = [one.name for one in every if nn.parameter.is_lazy(one.weight) or one.weight.dim() > 1]
    if not names:
        return "it has no matrix to constrain"
    words = [word for word in re.split(r"[.*]", pattern) if word]

    def nearness(name: str) -> float:
        """The sum, over the pattern's words, of how like each is to some part of the name."""
        parts = name.split(".")
        return sum(max(difflib.SequenceMatcher(None, word, part).ratio() for part in parts) for word in words)

    if len(names) > _MOST_LISTED:
        names.sort(key=nearness, reverse=True)
    return "give name= one of " + ", ".join(names[:_MOST_LISTED]) + (", …" * (len(names) > _MOST_LISTED))
