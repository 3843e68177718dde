"""A trained rotation R of a layer's outputs. The layer computes R(Wx + b), and W is frozen."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from quotorch._geometry.weights import WeightManifold
from quotorch._torch.internals import forward_hooks, parameter_dict, remove_load_hooks
from quotorch._torch.precision import no_autocast, widest, working_dtype
from quotorch._torch.sharding import whole
from quotorch._util.checks import check_count
from quotorch.manifolds import SpecialOrthogonal
from quotorch.manifolds._linalg import polar_factor
from quotorch.nn._huggingface.classes import CONV1D, is_a, parts_of_adapters
from quotorch.nn._huggingface.offloading import with_values
from quotorch.nn._matching import Match, weights_of
from quotorch.nn._owned_parameters import own
from quotorch.nn._rotation_checks import LABEL

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def is_rotated(layer: nn.Module) -> bool:
    return rotate_outputs in forward_hooks(layer).values()


def check_rotatable(match: Match, blocks: int, label: str) -> None:
    layer = match.owner
    check_count("blocks", blocks)
    known = isinstance(layer, (nn.Linear, nn.Embedding, *_CONVOLUTIONS)) or is_a(layer, CONV1D)
    # torch's attention gives its `out_proj` this class, and reads its weight without calling it.
    uncalled = isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
    if not known or uncalled or match.leaf != "weight" or getattr(layer, "groups", 1) > 1:
        raise ValueError(
            f"{label} cannot be rotated: give the weight of a linear layer, an embedding or an ungrouped "
            "convolution that the model calls, or use `constrain`"
        )
    if hasattr(layer, "rotation"):
        raise ValueError(f"{label} has a rotation already: `release` the model first")
    if match.weight.is_complex() or hasattr(match.weight, "manifold"):
        raise ValueError(f"{label} is complex or constrained: rotate a plain, real weight")
    if (outputs := match.weight.shape[_output_axis(layer)]) % blocks:
        raise ValueError(f"{label} has {outputs} outputs, which cannot be cut into {blocks} equal blocks")


def check_rotations_are_kept(module: nn.Module, matches: list[Match], models: list[nn.Module]) -> None:
    """Refuse the rotation of a layer that one of these models ties to another, or has in an adapter."""
    places = {(id(one.owner), one.leaf): id(one.weight) for model in models for one in weights_of(model)}
    holders, factors = Counter(places.values()), set().union(*map(parts_of_adapters, models))
    for one in (one for one in matches if one.leaf == "weight"):
        if id(one.owner) in factors:
            raise ValueError(
                f"{one.label(module)} belongs to an adapter, which PEFT saves and merges without a rotation: "
                "use `constrain`"
            )
        if holders[id(one.weight)] > 1:
            raise ValueError(
                f"{one.label(module)} is tied, and a rotation would cut the tie: use `constrain`"
            )


def add_rotation(match: Match, blocks: int, label: str) -> None:
    layer, weight = match.owner, match.weight
    side = weight.shape[_output_axis(layer)] // blocks
    start = torch.eye(side, dtype=weight.dtype, device=weight.device).repeat(blocks, 1, 1)
    layout = WeightManifold(SpecialOrthogonal(), start.shape, batched=True, label=LABEL + label)
    layout.lacks_optimizer = True
    own(layer, "rotation", layout)
    layer.rotation = nn.Parameter(start)
    layer.register_forward_hook(rotate_outputs, prepend=True)
    layer.register_load_state_dict_pre_hook(unfold_on_loading)
    weight.requires_grad_(False)


def rotate_outputs(layer: Any, _: Any, output: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and (
        checks := getattr(parameter_dict(layer), "rotation_checks", None)
    ):
        checks.is_called = True
    axis = 1 - layer.weight.dim() if isinstance(layer, _CONVOLUTIONS) else -1
    rotation = layer.rotation
    if rotation.is_meta:
        with with_values(layer):
            rotation = layer.rotation
    return _turned(output, rotation.to(output), axis)


def unfold_on_loading(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Load a stock layer's state, as sentence-transformers' trainer hands it over when it resumes.

    If that weight is the frozen one rotated, the rotation is found again, so that the optimizer's state still
    fits it. Any other weight becomes the frozen one.
    """
    saved = state.get(prefix + "weight")
    if saved is None or prefix + "rotation" in state or saved.shape != layer.weight.shape:
        return
    blocks, side, _ = layer.rotation.shape
    rotation = torch.eye(side, device=saved.device).repeat(blocks, 1, 1)
    if not (saved.is_meta or layer.weight.is_meta):
        frozen = whole(layer.weight.detach()).to(saved.device)
        old, new = (
            widest(one).movedim(_output_axis(layer), 0).reshape(blocks, side, -1) for one in (frozen, saved)
        )
        if not old.equal(new) and new.isfinite().all() and old.isfinite().all():
            nearest = polar_factor(new @ old.mT, rotation=True)  # the orthogonal Procrustes problem
            if (nearest @ old - new).norm() <= 8 * torch.finfo(saved.dtype).eps * new.norm():
                rotation, state[prefix + "weight"] = nearest, frozen
                if (bias := state.get(prefix + "bias")) is not None:
                    state[prefix + "bias"] = _turned(widest(bias), nearest.mT, 0).to(bias.dtype)
    state[prefix + "rotation"] = rotation.to(saved.dtype).contiguous()


def rotated_parts(layer: nn.Module, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weight and bias of a stock layer that computes what these parts of a rotated one do."""
    axes = {"weight": _output_axis(layer), "bias": 0}
    rotation = parts["rotation"].to(working_dtype(parts["rotation"].dtype))
    with no_autocast(rotation.device):
        return {
            name: _turned(parts[name].to(rotation.dtype), rotation, axis).to(parts[name].dtype).contiguous()
            for name, axis in axes.items()
            if parts.get(name) is not None
        }


@torch.no_grad()
def fold_rotation(layer: nn.Module) -> None:
    """Turn a rotated layer, whose manifolds are gone already, into the stock layer that it was."""
    parts = parameter_dict(layer)
    if "weight" not in parts or (getattr(layer, "bias", None) is not None and "bias" not in parts):
        raise ValueError("a rotated layer is pruned or parametrized: remove that first, as torch's docs say")
    trains = parts["rotation"].requires_grad
    for name, value in rotated_parts(layer, parts).items():
        parts[name] = nn.Parameter(value, trains if name == "weight" else parts[name].requires_grad)
    del parts["rotation"]
    remove_load_hooks(layer, [unfold_on_loading])
    hooks = forward_hooks(layer)
    del hooks[next(key for key, hook in hooks.items() if hook is rotate_outputs)]


def _output_axis(layer: nn.Module) -> int:
    return 1 if isinstance(layer, nn.Embedding) or is_a(layer, CONV1D) else 0


def _turned(values: Tensor, rotation: Tensor, axis: int) -> Tensor:
    blocks = values.movedim(axis, -1).unflatten(-1, rotation.shape[:2])
    return torch.einsum("bij,...bj->...bi", rotation, blocks).flatten(-2).movedim(-1, axis).contiguous()
