"""Which matrices a layer's weight stands for."""

import contextlib
import re

import geoopt
import torch
from torch import Tensor, nn

from quotorch._geometry.padded import Padded
from quotorch._geometry.weights import WeightManifold, has_independent_rows, matrix_size
from quotorch._util.checks import check_count
from quotorch.nn._huggingface.classes import CONV1D, is_a

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
TABLES = (nn.Embedding, nn.EmbeddingBag)
# Their weights are (outputs, inputs...), and the quotient's rotations act on the outputs.
_OUTPUTS_FIRST = (nn.Linear, nn.Bilinear, *CONVOLUTIONS, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)


def describe(module: nn.Module, name: str) -> str:
    return f"{name} {tuple(getattr(module, name).shape)} of {type(module).__name__}"


def layout_of(
    module: nn.Module,
    name: str,
    manifold: geoopt.Manifold,
    label: str,
    *,
    blocks: int | None = None,
    batched: bool = False,
    named_alone: bool = False,
) -> WeightManifold:
    """The manifold of a module's weight in its stored shape. It refuses a constraint that makes no sense.

    `named_alone` is whether the weight was named without a pattern or `blocks`.
    """
    shape = getattr(module, name).shape
    if len(shape) < min(2, max(1, manifold.ndim)) or 0 in shape:
        raise ValueError(f"{label} is no matrix: constrain a weight with two dimensions or more")
    if isinstance(module, TABLES) and module.max_norm is not None:
        raise ValueError(
            f"{label} is rescaled in place by max_norm, which breaks a constraint: drop max_norm"
        )
    if getattr(module, name).is_complex() and not getattr(manifold, "takes_complex", False):
        raise ValueError(
            f"{label} is complex, and {manifold} is not: use quotorch's Oblique, Stiefel or Grassmann"
        )
    if len(shape) == 1:
        if blocks not in (None, 1):
            raise ValueError(f"{label} is one vector, which takes no blocks")
        return WeightManifold(manifold, shape, label=label)
    if isinstance(module, TABLES) and module.padding_idx is not None and blocks in (None, 1):
        manifold = _with_padding(manifold, module.weight)
    if blocks is not None:
        check_count("blocks", blocks)
        if len(shape) == 3 and blocks == shape[0] > 1 and not (batched or isinstance(module, CONVOLUTIONS)):
            blocks, batched = None, True  # a block for each matrix of a stack
    batched = batched and len(shape) > 2
    groups, flipped = (int(blocks or 1), False) if batched else _cut(module, name, blocks, label)
    if named_alone and manifold.ndim < 2 and is_a(module, CONV1D):
        flipped = False  # the checkpoints of such a layer have their vectors in the stored rows
    rows, columns = matrix_size(shape, flipped=flipped, batched=batched)
    if rows % groups:
        raise ValueError(f"{label} has {rows} outputs, which cannot be cut into {groups} equal blocks")
    transposed = None
    if getattr(manifold, "rotates_columns", False) and not batched:
        transposed = _quotient_side(module, rows // groups, columns, flipped, label)
    elif flipped and isinstance(module, TABLES) and manifold.ndim < 2:
        transposed = True  # the vectors of a table are its entries, or here the parts of them
    layout = WeightManifold(
        manifold, shape, transposed=transposed, groups=groups, label=label, flipped=flipped, batched=batched
    )
    layout._assert_check_shape(shape, label)
    return layout


def _with_padding(manifold: geoopt.Manifold, table: Tensor) -> geoopt.Manifold:
    """A padding row is zero, which has no nearest point among unit rows."""
    if isinstance(manifold, Padded) or not has_independent_rows(manifold):
        return manifold
    place = next(manifold.buffers(), next(manifold.parameters(), torch.zeros((), device="cpu")))
    with contextlib.suppress(ValueError):
        if place.is_meta or manifold.projx(place.new_zeros(1, table.shape[1])).isfinite().all():
            return manifold
    return Padded(manifold)


def _fused_parts(module: nn.Module, name: str, label: str) -> tuple[int, str]:
    """How many separate maps the weight's outputs are, and what they are called."""
    shape = getattr(module, name).shape
    if isinstance(module, nn.RNNBase | nn.RNNCellBase) and name.startswith(("weight_ih", "weight_hh")):
        return shape[0] // module.hidden_size, "gates"
    is_named_so = re.search(r"(^|\.)(qkv|c_attn|Wqkv|in_proj_weight)\b", label)
    return 3 if is_named_so and max(shape) == 3 * min(shape) else 1, "parts: query, key and value"


def _cut(module: nn.Module, name: str, blocks: int | None, label: str) -> tuple[int, bool]:
    """Into how many blocks the weight is cut, and whether they lie along its columns."""
    own = module.groups if isinstance(module, CONVOLUTIONS) else 1
    if blocks is None:
        blocks = 3 if isinstance(module, nn.MultiheadAttention) and name == "in_proj_weight" else own
    elif blocks % own:
        raise ValueError(f"{label} has {own} groups, so blocks must be a multiple of {own}, and not {blocks}")
    parts, called = _fused_parts(module, name, label)
    if blocks > 1 and blocks % parts:
        raise ValueError(
            f"{label} holds {parts} {called}, and {blocks} blocks would straddle them. blocks counts them "
            f"all: give blocks={parts} for one block in each, or blocks={parts * blocks} for {blocks} in each"
        )
    if isinstance(module, CONVOLUTIONS) and module.transposed and blocks != own:
        if own > 1 or module.out_channels % blocks:
            raise ValueError(f"the output channels of {label} cannot be cut into {blocks} equal blocks")
        return int(blocks), True
    return int(blocks), is_a(module, CONV1D) or (isinstance(module, TABLES) and blocks > 1)


def _quotient_side(module: nn.Module, rows: int, columns: int, flipped: bool, label: str) -> bool | None:
    """Whether the quotient's rotations act on the matrix's rows, or None for an unknown kind of layer.

    They act on the layer's outputs, which must be no more than its inputs.
    """
    if isinstance(module, CONVOLUTIONS) and module.transposed:
        raise ValueError(f"{label} mixes outputs and kernel on one side, so it has no quotient: use Stiefel")
    on_rows = flipped or isinstance(module, _OUTPUTS_FIRST)
    if not (on_rows or isinstance(module, TABLES)):
        return None
    inputs, outputs = (columns, rows) if on_rows else (rows, columns)
    if outputs > inputs:
        raise ValueError(
            f"a quotient layer cannot widen, and {label} maps {inputs} to {outputs}: use Stiefel"
        )
    return on_rows
