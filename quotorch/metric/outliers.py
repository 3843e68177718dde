"""Finds cells, such as a mark for missing data, that are so large that a model would see nothing else."""

import warnings

import torch
from torch import Tensor

from quotorch._errors import UserError

_NO_DATA_MARK = 1e30  # such marks lie near the end of float32's range
_ABSURD = 1e7  # times a usual row's largest cell: past that, float32 loses the other rows beside it
_SUSPECT = 1e3  # times the largest cell of 99 rows in 100


def check_magnitudes(x: Tensor, *, warn: bool = False) -> None:
    peaks = torch.maximum(x.amax(1), -x.amin(1)).double()
    filled = peaks[peaks > 0]
    if not len(filled):
        return
    usual = float(filled.median())
    # Features that are huge throughout are no fault, so a mark must also stand out from the cells around it.
    is_marked = (
        float(filled.max()) >= _NO_DATA_MARK
        and float(x[peaks.argmax()].abs().min()) < _NO_DATA_MARK / _ABSURD
    )
    limit = min(_ABSURD * usual, _NO_DATA_MARK if is_marked else torch.inf)
    if float(filled.max()) >= limit:
        raise UserError(
            f"{_worst(x, peaks, limit)}: if that marks missing data, fill it in or remove the row"
        )
    limit = _SUSPECT * float(filled.kthvalue(max(1, int(0.99 * len(filled)))).values)
    if warn and float(filled.max()) >= limit:
        warnings.warn(f"{_worst(x, peaks, limit)}, and may spoil the model", stacklevel=1)


def _worst(x: Tensor, peaks: Tensor, limit: float) -> str:
    row, count = int(peaks.argmax()), int((peaks >= limit).sum())
    column, others = int(x[row].abs().argmax()), f" (as do {count - 1:,} more)" * (count > 1)
    value = float(x[row, column])
    return f"row {row} of the features has {value:.3g} in column {column}, far beyond the rest{others}"
