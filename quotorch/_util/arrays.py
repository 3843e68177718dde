"""Users' arrays in the form that torch takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def stacked(values: Any) -> Any:
    """A column whose cells are arrays, such as `frame["embedding"]`, as rows. Anything else stays."""
    shape = getattr(values, "shape", ())
    if (
        isinstance(values, Tensor)
        or not hasattr(values, "__array__")
        or not (shape and shape[0] and shape[1:] in ((), (1,)))
    ):
        return values
    cells = np.asarray(values).ravel()
    if not isinstance(cells[0], np.ndarray | list | tuple | Tensor):
        return values
    for row, cell in enumerate(cells):
        if np.shape(cell) != np.shape(cells[0]):
            raise ValueError(
                f"row {row} of the column has shape {np.shape(cell)}, and row 0 has {np.shape(cells[0])}"
            )
    return np.stack(list(cells))


def as_tensor(values: Any) -> Tensor:
    """It shares an array's memory, unless that is reversed, read-only, or of a type that torch lacks."""
    if isinstance(values, Tensor):
        return values
    array = np.asarray(stacked(values))
    dtype = (
        np.float64
        if array.dtype.kind == "O" or array.dtype == np.longdouble
        else array.dtype.newbyteorder("=")
    )
    array = np.require(array, dtype, ["C", "W"])
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
