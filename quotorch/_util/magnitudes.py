"""Features of extreme size: marks for missing data, and rows whose length float32 can't hold."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quotorch._util.errors import UserError

Range = tuple[list[float], list[float]]  # each column's least and greatest value

_NINES = [10.0**digits - last for digits in range(3, 13) for last in (1, 0.1, 0.01)]
_MARKS = torch.tensor(
    [
        -99,
        -99.9,
        -99.99,
        *_NINES,
        *(-one for one in _NINES),
        32767,
        -32767,
        -32768,
        65535,
        2**31,
        -(2**31),
        2**32,
    ]
).float()
_LEAST_MARK, _HUGE = 99, 1e20  # every value from `_HUGE` on may be a mark
# How many times the rest of its column a value must be, to be refused. A heavy tail has no such gap.
_GAP_OF_A_MARK, _GAP_IF_REPEATED = 5, 100
_GAP_OF_A_ROW = 1e3  # times the largest cell of 99 rows in 100
_PAST_FLOAT32 = 1e7  # times a usual row's largest cell, beside which float32 loses the other rows
_MOST_CODES = 4
_LEAST_OTHERS = 8  # so many other cells show what is usual in a column


def unit_length(x: Tensor) -> Tensor:
    """`normalize`, also for rows whose squares overflow or vanish. A power of two changes no digit."""
    halves = x.detach().abs().amax(1, keepdim=True) / 2
    scales = torch.where(halves >= torch.finfo(x.dtype).tiny, halves, 1.0).log2().floor().exp2()
    return torch.nn.functional.normalize(x / scales, dim=1)


def range_of(x: Tensor) -> Range:
    return x.amin(0).tolist(), x.amax(0).tolist()


def check_magnitudes(x: Tensor, *, trained_on: Range | None = None, names: Sequence[str] = ()) -> None:
    """Refuse cells beside which a model would see little else. `names` are those of the columns."""
    x = x.detach().cpu()
    known = torch.tensor(trained_on or [], dtype=torch.float64).view(-1, x.shape[1])
    found = _mark_in(x, known, -1) or _mark_in(x, known, 1) or _outlier_in(x, known)
    if found is not None:
        row, column = found
        others = int((x[:, column] == x[row, column]).sum()) - 1
        raise UserError(
            f"row {row} of the features has {float(x[row, column]):.9g} in column "
            f"{repr(names[column]) if names else column}, far beyond the rest"
            + f" (as do {others:,} more)"
            * (others > 0)
            + ": if that marks missing data, fill it in or remove the row. "
            "If it is a true value, give --keep-extremes (in Python, keep_extremes=True)"
        )


def _mark_in(x: Tensor, known: Tensor, sign: int) -> tuple[int, int] | None:
    """One value far above (or below) all others of its column, which is repeated or is a well-known mark."""
    ends = x.amax(0) if sign > 0 else -x.amin(0)
    for column in (ends >= _LEAST_MARK).nonzero()[:, 0].tolist():
        values, end = sign * x[:, column].double(), float(ends[column])
        is_mark = end >= _HUGE or sign * end in _MARKS
        is_end = values >= 0.75 * end  # codes such as 998 and 999 come together
        if not is_mark or len(values[is_end].unique()) > _MOST_CODES:
            is_end = values == end
        rest = torch.cat([values[~is_end], sign * known[:, column]])
        if not len(rest):
            continue
        is_repeated = int(is_end.sum()) >= max(2, len(x) / 100) and (
            len(known) or rest.count_nonzero() >= _LEAST_OTHERS
        )
        size, side = max(float(rest.abs().max()), 1), max(float(rest.max()), 1)
        if (is_mark and end >= _GAP_OF_A_MARK * (size if end >= _HUGE else side)) or (
            is_repeated and end >= _GAP_IF_REPEATED * size
        ):
            return int(values.argmax()), column
    return None


def _outlier_in(x: Tensor, known: Tensor) -> tuple[int, int] | None:
    peaks = torch.maximum(x.amax(1), -x.amin(1)).double().nan_to_num()
    filled = peaks[peaks > 0]
    if not len(filled):
        return None
    if len(known):
        most = _GAP_OF_A_ROW * float(known.abs().max())
    else:
        usual = float(filled.kthvalue(max(1, int(0.99 * len(filled)))).values)
        most = min(_GAP_OF_A_ROW * usual, _PAST_FLOAT32 * float(filled.median()))
    row = int(peaks.argmax())
    return (row, int(x[row].abs().argmax())) if peaks[row] > most else None
