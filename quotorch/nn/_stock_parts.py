"""The whole map of a layer with a scale or a rotation, as the weight and bias of a stock layer.

Whatever copies, saves or rewrites such a layer's weight alone gets these, or is refused.
"""

from torch import Tensor, nn

from quotorch.nn._layer import scale_of
from quotorch.nn._rotation import is_rotated, rotated_parts


def is_foldable(layer: nn.Module) -> bool:
    return is_rotated(layer) or scale_of(layer) is not None


def stock_parts(layer: nn.Module, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """`parts` holds the layer's tensors by their names. The bias is left out if it stays as it is."""
    if is_rotated(layer):
        return rotated_parts(layer, parts)
    if scale_of(layer) is None:
        return {"weight": parts["weight"]}
    return {"weight": (parts["scale"][:, None] * parts["weight"].flatten(1)).view_as(parts["weight"])}
