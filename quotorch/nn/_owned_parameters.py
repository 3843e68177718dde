"""Keeps a module's weights on their manifolds when torch replaces them.

torch replaces or swaps parameters in many places (`to_empty`, `assign=True`, FSDP2, conversions), and each
drops a parameter's class and attributes. All of them go through the module's dict of parameters. So the
module *owns* the manifolds: its dict remembers them, and *tags* whatever parameter takes a weight's place, by
giving it the class `ManifoldParameter` and the attribute `manifold`.
"""

import functools
import warnings
from collections.abc import ItemsView, Iterator
from typing import Any, cast

import geoopt
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from quotorch._geometry.parameters import manifold_of
from quotorch._geometry.refusals import WATCHERS
from quotorch._geometry.weights import WeightManifold
from quotorch._torch.internals import parameter_dict, remove_load_hooks, set_parameter_dict
from quotorch.nn._nearest_point import plan_move, warn_if_far, why_off
from quotorch.nn._rotation_checks import RotationChecks

# `save_pretrained` folds a scale or a rotation into its weight, for those who load it without quotorch. It
# keeps the parts under keys with this ending, and a layer that has those parts loads them instead.
UNFOLDED = "_unfolded"


class OwnedParameters(dict[str, Any]):
    """A module's dict of parameters, which tags the constrained ones.

    It tags a parameter in place, so ties and optimizers' references to it stay valid.
    """

    def __init__(self, parameters: dict[str, Any], manifolds: dict[str, WeightManifold]) -> None:
        super().__init__(parameters)
        self.manifolds = manifolds
        self.before_deletion: dict[str, Any] = {}
        self.rotation_checks: RotationChecks | None = None
        self.watch_rotation()
        _follow_ties()

    def watch_rotation(self) -> None:
        if RotationChecks.are_needed(self.manifolds):
            self.rotation_checks = WATCHERS[id(self)] = RotationChecks(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self.items()), self.manifolds)

    def __setitem__(self, name: str, value: Any) -> None:
        manifold = self.manifolds.get(name)
        if manifold is not None and isinstance(value, Parameter):
            if value.shape != manifold.shape:
                self.manifolds[name] = manifold.resized(value.shape)
            _tag(value, self.manifolds[name])
        super().__setitem__(name, value)
        if not torch.compiler.is_compiling():
            self.before_deletion = {}

    def __getitem__(self, name: str) -> Any:
        if name in self.manifolds:
            self.retag()
        elif name == "weight" and not torch.compiler.is_compiling() and self.rotation_checks is not None:
            self.rotation_checks.note_read()
        return super().__getitem__(name)

    def __delitem__(self, name: str) -> None:
        self.before_deletion = dict(super().items())
        super().__delitem__(name)

    def items(self) -> Any:
        return super().items() if torch.compiler.is_compiling() else _RetaggingItems(self)

    def retag(self) -> None:
        """Tag the parameters again. `swap_tensors` removes a tag without going through `__setitem__`."""
        if torch.compiler.is_compiling():
            return
        for name, manifold in list(self.manifolds.items()):
            parameter = self.get(name)
            present = manifold_of(parameter)
            if isinstance(present, WeightManifold):
                manifold = self.manifolds[name] = (
                    present  # another holder of a tied weight may have changed it
                )
            else:
                _tag(parameter, manifold)
            if isinstance(parameter, Parameter):
                manifold.follow(parameter)
                # A sharding library leaves a flat or empty tensor here for a while, which is no resizing.
                if (
                    parameter.shape != manifold.shape
                    and parameter.dim() == manifold.ndim
                    and parameter.numel()
                ):
                    self._resize(name, parameter)

    def _resize(self, name: str, parameter: Parameter) -> None:
        """Follow a weight whose `.data` was given another shape, as `resize_token_embeddings` does."""
        old = self.manifolds[name]
        try:
            move = plan_move(parameter, old.resized(parameter.shape))
        except ValueError as error:
            del self.manifolds[name]
            untag(parameter)
            warnings.warn(f"{old.label} was resized, and its constraint is lost: {error}", stacklevel=2)
            return
        move.make()
        self.manifolds[name] = move.layout
        _tag(parameter, move.layout)
        warn_if_far([move], stacklevel=3)


class _RetaggingItems(ItemsView[str, Any]):
    """torch converts parameters as it loops over these items, so they are tagged again when a loop ends."""

    _mapping: OwnedParameters

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        self._mapping.retag()
        yield from dict.items(self._mapping)
        self._mapping.retag()


def _tag(parameter: Any, manifold: WeightManifold) -> None:
    if manifold_of(parameter) is not manifold and isinstance(parameter, Parameter):
        manifold.built_empty |= parameter.is_meta
        if type(parameter) is Parameter:  # a DTensor must keep its class, and gets the attribute alone
            parameter.__class__ = geoopt.ManifoldParameter
        cast(geoopt.ManifoldParameter, parameter).manifold = manifold


def untag(parameter: Any) -> None:
    if isinstance(parameter, geoopt.ManifoldParameter):
        parameter.__class__ = Parameter
    vars(parameter).pop("manifold", None)


def own(module: Module, name: str, manifold: WeightManifold) -> None:
    """From now on, the module's parameter `name` lies on `manifold`."""
    parameters = parameter_dict(module)
    if not isinstance(parameters, OwnedParameters):
        parameters = OwnedParameters(parameters, {})
        set_parameter_dict(module, parameters)
        module.register_load_state_dict_pre_hook(warn_if_off_manifold)
        module.register_load_state_dict_post_hook(retag_after_loading)
    parameters.manifolds[name] = manifold
    parameters.watch_rotation()


def own_everywhere(model: Module, layouts: dict[Tensor, WeightManifold]) -> None:
    """Put these weights on their manifolds in each module of the model that holds them."""
    for holder in model.modules():
        for key, weight in list(parameter_dict(holder).items()):
            if weight in layouts:
                own(holder, key, layouts[weight])
                parameter_dict(holder)[key] = weight  # this gives the weight its new manifold


def drop(model: Module, weight: Tensor) -> None:
    """Make one weight of the model a plain one again."""
    for holder in model.modules():
        for key, value in list(parameter_dict(holder).items()):
            if value is weight:
                _manifolds_of(holder).pop(key, None)
    untag(weight)


def disown(module: Module) -> None:
    """Undo `own` for all of the module's parameters."""
    set_parameter_dict(module, dict(parameter_dict(module).items()))
    remove_load_hooks(module, (warn_if_off_manifold, retag_after_loading))


def has_constraints(model: Any) -> bool:
    return isinstance(model, Module) and any(map(_manifolds_of, model.modules()))


def _manifolds_of(module: Module) -> dict[str, WeightManifold]:
    parameters = parameter_dict(module)
    return parameters.manifolds if isinstance(parameters, OwnedParameters) else {}


@functools.cache
def _follow_ties() -> None:
    torch.nn.modules.module.register_module_parameter_registration_hook(_adopt)


def _adopt(module: Module, name: str, parameter: Parameter | None) -> None:
    """Make a module an owner too when it is given a constrained weight, or replaces one that it shared."""
    owned = _manifolds_of(module)
    for candidate in (parameter, None if name in owned else parameter_dict(module).get(name)):
        manifold = manifold_of(candidate)
        if isinstance(manifold, WeightManifold):
            own(module, name, manifold)
            return
    parameters: Any = parameter_dict(module)
    before, gone = getattr(parameters, "before_deletion", {}), name.removesuffix("_g")
    if (
        gone != name
        and gone in before.keys() - parameters.keys()
        and (gone in owned or parameters.rotation_checks)
    ):
        dict.clear(parameters)
        dict.update(parameters, before)  # the old `weight_norm` has only deleted the weight so far
        raise ValueError(
            f"weight_norm would replace the {gone} of a constrained or rotated {type(module).__name__}: "
            "apply it to `quotorch.nn.release(model)`. `constrain(layer, Oblique())` holds rows at length one"
        )


def retag_after_loading(module: Module, _: Any) -> None:
    parameters = parameter_dict(module)
    if isinstance(parameters, OwnedParameters):
        parameters.retag()
        for name, manifold in parameters.manifolds.items():
            manifold.built_empty = getattr(parameters.get(name), "is_meta", False)


def warn_if_off_manifold(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in parameter_dict(module):
        if prefix + name + UNFOLDED in state:
            state[prefix + name] = state.pop(prefix + name + UNFOLDED)
    for name, manifold in _manifolds_of(module).items():
        saved = state.get(prefix + name)
        if isinstance(saved, Tensor) and saved.shape == manifold.shape and not saved.is_meta:
            warn_if_loaded_off(prefix + name, saved, manifold)


def warn_if_loaded_off(name: str, saved: Tensor, manifold: WeightManifold) -> None:
    manifold.__dict__.pop("loaded_off", None)
    if (reason := why_off(saved, manifold)) is not None:
        manifold.loaded_off = True
        warnings.warn(
            f"the checkpoint's {name} is not on {manifold} ({reason}). It is loaded as it is. Before you "
            "train it, `quotorch.nn.constrain` moves it to its nearest point, or `quotorch.nn.release` frees "
            "it",
            stacklevel=3,
        )
