"""Users' features and groups, as the arrays and tensors that the learner takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._util.arrays import as_tensor, stacked

# `finite_tensor` checks for NaN instead, as it can name the cell.
FEATURE_CHECKS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}


def as_array(values: Any) -> Any:
    """Tensors become arrays, and narrow numbers float32, which holds them in half of float64's memory."""
    values = stacked(values)
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    narrow = (
        isinstance(values, np.ndarray)
        and values.ndim == 2
        and values.dtype in (np.float16, np.uint8, np.int8)
    )
    return values.astype(np.float32) if narrow else values


def group_numbers(groups: Any, count: int) -> Tensor:
    names = np.asarray(as_array(groups), dtype=object)
    if names.shape not in ((count,), (count, 1)):
        raise ValueError(f"groups has shape {names.shape}: give one for each of the {count:,} rows")
    numbers: dict[Any, int] = {}
    for row, name in enumerate(names.flat):
        if str(name) in ("None", "nan", "<NA>", "NaT") and not isinstance(name, str):
            raise ValueError(f"row {row} has no group: give it one, or a name of its own")
        numbers.setdefault(name, row)
    return torch.tensor([numbers[name] for name in names.flat])


def finite_tensor(features: np.ndarray, name: str = "X") -> Tensor:
    x = as_tensor(features)
    broken = (~(x.amax(1).isfinite() & x.amin(1).isfinite())).nonzero()
    if len(broken):
        row = int(broken[0])
        raise ValueError(
            f"{name} has NaN or infinity in {len(broken):,} of its rows, first in row {row}, column "
            f"{int((~x[row].isfinite()).nonzero()[0])}: remove those rows, or fill in the cells"
        )
    return x
