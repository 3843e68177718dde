"""Put weights of any module on a manifold, or give them a trained rotation."""

from typing import TypeVar

import geoopt
from torch import nn

from quotorch._geometry.weights import WeightManifold
from quotorch.nn._huggingface.offloading import refuse_offloaded
from quotorch.nn._huggingface.parents import check_adapters_save, models_around
from quotorch.nn._layout import layout_of
from quotorch.nn._matching import find
from quotorch.nn._nearest_point import of_trained_weights, plan_move, refuse_the_boundary, warn_if_far
from quotorch.nn._owned_parameters import own_everywhere
from quotorch.nn._rotation import add_rotation, check_rotatable, check_rotations_are_kept, is_rotated

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def constrain(
    module: AnyModule,
    manifold: geoopt.Manifold,
    *,
    name: str = "weight",
    blocks: int | None = None,
    batched: bool = False,
) -> AnyModule:
    """Move weights to their nearest points on a manifold, and make each a `geoopt.ManifoldParameter`.

    A weight keeps its shape, its `state_dict` key and its ties. It is treated as the matrix of its first
    dimension by all the others. A grouped convolution has one such matrix for each group, and attention's
    `in_proj_weight` has one each for the query, key and value. Stiefel and Grassmann make the shorter side of
    a matrix orthonormal.

    If any weight cannot be constrained, none is. A warning says when a weight that may have been trained
    moves by more than a tenth of its norm.

    Args:
        module: The layer or model that has the weights. It is changed in place.
        manifold: An instance of any geoopt manifold.
        name: The weight's name in the module, such as `"encoder.fc.weight"`, or a shell-style pattern, such
            as `"*.query.weight"`. A `*` matches dots too.
        blocks: Cut the layer's outputs into this many equal blocks in all, and constrain each apart: the
            number of heads, three times that for a fused query, key and value, or 4 for an LSTM's gates.
        batched: Treat a weight of shape (..., rows, columns) as a batch of matrices. `blocks` then cuts the
            rows of each.

    Returns:
        The same module.
    """
    if not isinstance(manifold, geoopt.Manifold):
        raise TypeError(f"manifold is {manifold!r}: give an instance, such as quotorch.manifolds.Stiefel()")
    base = manifold.base if isinstance(manifold, WeightManifold) else manifold
    found = find(module, name)
    refuse_offloaded(module.modules() if any(one.weight.is_meta for one in found) else (), "constrain")
    for one in found:
        if one.leaf == "weight" and is_rotated(one.owner):
            raise ValueError(f"{one.label(module)} is frozen under a rotation: `release` the model first")
    alone = found[0].name == name and blocks is None
    layouts = [
        layout_of(
            one.owner, one.leaf, base, one.label(module), blocks=blocks, batched=batched, named_alone=alone
        )
        for one in found
    ]
    moves = [plan_move(one.weight, layout) for one, layout in zip(found, layouts, strict=True)]
    for move in moves:
        refuse_the_boundary(move)
    check_adapters_save(
        module, [one for one, move in zip(found, moves, strict=True) if move.point is not None]
    )
    warn_if_far(of_trained_weights(module, moves), stacklevel=3)
    for move in moves:
        move.make()
    own_everywhere(module, {move.weight: move.layout for move in moves})
    return module


def rotate(module: AnyModule, *, name: str = "weight", blocks: int = 1) -> AnyModule:
    """Freeze weights, and train a rotation of their layers' outputs instead.

    The rotation starts as the identity, so the model's outputs don't change. It is the layer's new parameter
    `rotation`, on `quotorch.manifolds.SpecialOrthogonal`. However it is trained, the layer keeps its singular
    values. `release` folds it into the weight and the bias.

    Args:
        module: The layer or model that has the weights. It is changed in place.
        name: The name or pattern of the weights, as for `constrain`. Each must be that of a linear layer, an
            embedding or a convolution, and tied to no other. The model must call the layer: if it only
            reads the weight, the first step of training is refused.
        blocks: Cut the outputs into this many equal blocks, such as heads, and rotate each apart. More blocks
            have fewer parameters, and take cheaper steps.

    Returns:
        The same module.
    """
    found = find(module, name)
    refuse_offloaded(module.modules() if any(one.weight.is_meta for one in found) else (), "rotate")
    for one in found:
        check_rotatable(one, blocks, one.label(module))
    check_rotations_are_kept(module, found, [module, *models_around(module)])
    check_adapters_save(module, found)
    for one in found:
        add_rotation(one, blocks, one.label(module))
    return module
