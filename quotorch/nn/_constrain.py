"""Put a weight of any module on a manifold."""

from typing import TypeVar

import geoopt
import torch
from torch import Tensor, nn

from quotorch._precision import widest, working_dtype
from quotorch._sharding import whole, write_
from quotorch._torch_internals import parameter_dict
from quotorch.manifolds import Grassmann, Quotient, Stiefel
from quotorch.manifolds._orthonormal import Orthonormal
from quotorch.manifolds._weights import WeightManifold
from quotorch.nn._ownership import own

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Their weights are (outputs, inputs...), and the quotient's rotations act on the outputs.
_OUTPUTS_FIRST = (nn.Linear, nn.Bilinear, *_CONVOLUTIONS, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)


def constrain(module: AnyModule, manifold: geoopt.Manifold, *, name: str = "weight") -> AnyModule:
    """Move a weight to its nearest point on a manifold, and make it a `geoopt.ManifoldParameter`.

    The weight keeps its shape, its `state_dict` key and its ties. It is treated as the matrix of its first
    dimension by all the others. A grouped convolution has one such matrix for each group, and attention's
    `in_proj_weight` has one each for the query, key and value. Stiefel and Grassmann make the shorter side of
    a matrix orthonormal.

    Args:
        module: The layer or model that has the weight. It is changed in place.
        manifold: An instance of any geoopt manifold.
        name: The weight's name in the module. It may be dotted, as in `"encoder.fc.weight"`.

    Returns:
        The same module.
    """
    if not isinstance(manifold, geoopt.Manifold):
        raise TypeError(f"manifold is {manifold!r}: give an instance, such as quotorch.manifolds.Stiefel()")
    path, _, leaf = name.rpartition(".")
    owner, weight = _find(module, path, leaf)
    label = f"{name} of {type(module).__name__}" if path else describe(owner, leaf)
    layout = layout_of(
        owner, leaf, manifold.base if isinstance(manifold, WeightManifold) else manifold, label
    )
    if not weight.is_meta:
        _move_to_nearest_point(weight, layout)
    for holder in module.modules():
        for key in [key for key, value in parameter_dict(holder).items() if value is weight]:
            own(holder, key, layout)
            parameter_dict(holder)[key] = weight  # this gives the weight its new manifold
    return module


def describe(module: nn.Module, name: str) -> str:
    return f"{name} {tuple(getattr(module, name).shape)} of {type(module).__name__}"


def layout_of(module: nn.Module, name: str, manifold: geoopt.Manifold, label: str) -> WeightManifold:
    """The manifold of a module's weight in its stored shape. It refuses a constraint that makes no sense."""
    shape = getattr(module, name).shape
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"{label} is no matrix: constrain a weight with two dimensions or more")
    groups = module.groups if isinstance(module, _CONVOLUTIONS) else 1
    if isinstance(module, nn.MultiheadAttention) and name == "in_proj_weight":
        groups = 3
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        raise ValueError(
            f"{label} is rescaled in place by max_norm, which breaks a constraint: drop max_norm"
        )
    if getattr(module, name).is_complex() and not isinstance(manifold, Stiefel | Grassmann):
        raise ValueError(f"{label} is complex, and {manifold} is not: use quotorch's Stiefel or Grassmann")
    transposed = None
    if isinstance(manifold, Quotient):
        transposed = _quotient_side(module, shape[0] // groups, shape[1:].numel(), label)
    layout = WeightManifold(manifold, shape, transposed=transposed, groups=groups, label=label)
    layout._assert_check_shape(shape, label)
    return layout


def _quotient_side(module: nn.Module, rows: int, columns: int, label: str) -> bool | None:
    """Whether the quotient's rotations act on the weight's rows, or None for an unknown kind of layer.

    They act on the layer's outputs, which must be no more than its inputs.
    """
    if isinstance(module, _CONVOLUTIONS) and module.transposed:
        raise ValueError(f"{label} mixes outputs and kernel on one side, so it has no quotient: use Stiefel")
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        inputs, outputs = rows, columns
    elif isinstance(module, _OUTPUTS_FIRST):
        inputs, outputs = columns, rows
    else:
        return None
    if outputs > inputs:
        raise ValueError(
            f"a quotient layer cannot widen, and {label} maps {inputs} to {outputs}: use Stiefel"
        )
    return isinstance(module, _OUTPUTS_FIRST)


def _find(module: nn.Module, path: str, leaf: str) -> tuple[nn.Module, nn.Parameter]:
    owner = dict(module.named_modules(remove_duplicate=False)).get(path)
    weight = None if owner is None else parameter_dict(owner).get(leaf)
    if owner is None or weight is None:
        names = [key for key, p in module.named_parameters() if nn.parameter.is_lazy(p) or p.dim() > 1]
        listed = ", ".join(names[:6]) + (", …" if len(names) > 6 else "")
        remedy = f"give name= one of {listed}" if names else "it has no matrix to constrain"
        raise ValueError(
            f"{type(module).__name__} has no parameter {path + '.' * bool(path) + leaf!r}: {remedy}"
        )
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"{type(owner).__name__} has no shape yet: run one forward pass first")
    if not (weight.is_floating_point() or weight.is_complex()):
        raise ValueError(
            f"{describe(owner, leaf)} has dtype {weight.dtype}: constrain a floating-point weight"
        )
    return owner, weight


@torch.no_grad()
def _move_to_nearest_point(weight: Tensor, layout: WeightManifold) -> None:
    point = whole(weight.detach())
    if layout.check_point_on_manifold(point):
        return
    try:
        # In float64, a pretrained layer's nearly dead filters still have a direction.
        ours = isinstance(layout.base, Orthonormal)
        wide = widest(point) if ours else point.to(working_dtype(point.dtype))
        point = layout.projx(wide).to(point.dtype)
        fits, reason = layout.check_point_on_manifold(point, explain=True)
    except (ValueError, RuntimeError) as error:
        fits, reason = False, str(error)
    if not fits:
        raise ValueError(f"{layout.label} has no nearest point on {layout}: {reason}")
    write_(weight, point)
