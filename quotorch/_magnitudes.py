"""Features of extreme size: marks for missing data, and rows whose length float32 can't hold."""

import warnings

import torch
from torch import Tensor

from quotorch._errors import UserError

_NO_DATA_MARK = 1e30  # such marks lie near the end of float32's range
_ABSURD = 1e7  # times a usual row's largest cell: past that, float32 loses the other rows beside it
_SUSPECT = 1e3  # times the largest cell of 99 rows in 100
_SUSPECT_IF_REPEATED = 1e2  # times every other cell of its column
_WITNESSES = 8  # so many other cells show what is usual in a column
_REMEDY = "if that marks missing data, fill it in or remove the row"


def unit_length(x: Tensor) -> Tensor:
    """`normalize`, also for rows whose squares overflow or vanish. A power of two changes no digit."""
    halves = x.detach().abs().amax(1, keepdim=True) / 2
    scales = torch.where(halves >= torch.finfo(x.dtype).tiny, halves, 1.0).log2().floor().exp2()
    return torch.nn.functional.normalize(x / scales, dim=1)


def check_magnitudes(x: Tensor, *, warn: bool = False) -> None:
    """Refuse cells beside which a model would see nothing else. `warn` also names the doubtful ones."""
    peaks = _peaks(x, 1)
    filled = peaks[peaks > 0]
    if not len(filled):
        return
    usual, row = float(filled.median()), int(peaks.argmax())
    # Features that are huge throughout are no fault, so a mark must also stand out from the cells around it.
    is_marked = peaks[row] >= _NO_DATA_MARK and float(x[row].abs().min()) < _NO_DATA_MARK / _ABSURD
    absurd = min(_ABSURD * usual, _NO_DATA_MARK if is_marked else torch.inf)
    suspect = _SUSPECT * float(filled.kthvalue(max(1, int(0.99 * len(filled)))).values)
    column = int(x[row].abs().argmax())
    if peaks[row] >= absurd:
        raise UserError(f"{_named(x, peaks >= absurd, row, column)}: {_REMEDY}")
    doubt = _check_repeated_marks(x)
    if peaks[row] >= suspect:
        doubt = _named(x, peaks >= suspect, row, column)
    if warn and doubt:
        warnings.warn(f"{doubt}, and may spoil the model: {_REMEDY}", stacklevel=1)


def _check_repeated_marks(x: Tensor) -> str | None:
    """Refuse a mark that is too common to make its rows unusual, or describe a doubtful one.

    It is one value, far above all others of its column. A heavy tail has no such gap, nor have other units.
    """
    all_peaks = _peaks(x, 0)
    columns = (all_peaks >= _SUSPECT_IF_REPEATED).nonzero()[:, 0]
    if not len(columns):
        return None
    peaks = all_peaks[columns]
    repeats, others, rest = torch.zeros(3, len(columns), dtype=torch.float64)
    for part in x.split(4096):
        sizes = part[:, columns].cpu().abs()
        is_peak = sizes == peaks.to(sizes.dtype)
        sizes.masked_fill_(is_peak, 0)
        repeats += is_peak.sum(0)
        others += (sizes > 0).sum(0)
        rest = rest.maximum(_peaks(sizes, 0))
    # A column with nothing else but zeros can only be held against the other columns.
    alone = all_peaks.median().clamp_min(1) * _ABSURD / _SUSPECT_IF_REPEATED
    gaps = peaks / torch.where(others > 0, rest.clamp_min(1), alone) * (repeats >= max(2, len(x) / 100))
    absurd = (gaps >= _ABSURD) & (others >= _WITNESSES)
    if gaps.max() < _SUSPECT_IF_REPEATED:
        return None
    column = int(columns[(gaps * absurd if absurd.any() else gaps).argmax()])
    marked = x[:, column].abs().cpu() == all_peaks[column]
    fault = _named(x, marked, int(marked.nonzero()[0]), column)
    if absurd.any():
        raise UserError(f"{fault}: {_REMEDY}")
    return fault


def _peaks(x: Tensor, dim: int) -> Tensor:
    return torch.maximum(x.amax(dim), -x.amin(dim)).cpu().double().nan_to_num()


def _named(x: Tensor, marked: Tensor, row: int, column: int) -> str:
    value, count = float(x[row, column]), int(marked.sum())
    others = f" (as do {count - 1:,} more)" * (count > 1)
    return f"row {row} of the features has {value:.3g} in column {column}, far beyond the rest{others}"
