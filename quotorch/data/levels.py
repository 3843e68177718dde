"""From the levels of a deep image to 8 bits."""

import numpy as np

from quotorch._util.errors import UserError

_OVERSHOOT = 1.25  # resampling takes floats a little past white
_NEARLY_BLACK = 16  # of 255
_WHITES = tuple(2.0**bits - 1 for bits in (8, 10, 12, 14, 16))


def in_8_bits(levels: np.ndarray, *, is_float: bool) -> tuple[np.ndarray, str | None]:
    """The levels from 0 to 255, and what is doubtful about that."""
    low, peak = float(levels.min()), float(levels.max())
    second = float(levels.max(where=levels < peak, initial=low))
    is_marked = max(low, 0) < second <= peak / 4  # one level far above the rest: hot pixels, or "no data"
    white = white_of(low, second if is_marked else peak, is_float=is_float)
    doubt = None
    if (is_marked and peak > white) or white not in ((1, 255, 65535) if is_float else (65535,)):
        doubt = f"with {white:g} as white"
    if _is_dark(levels, white):
        doubt = f"dark, with {white:g} as white"
    return (levels.clip(0, white) * (255 / white)).round().astype(np.uint8), doubt


def white_of(low: float, peak: float, *, is_float: bool) -> float:
    """No file says which level is white. Take the least usual one that holds the peak."""
    usual = (1.0,) * is_float + _WHITES
    white = next((one for one in usual if peak <= one * (_OVERSHOOT if is_float else 1)), peak)
    unclear = is_float and _OVERSHOOT < peak < _NEARLY_BLACK
    if unclear or not np.isfinite([low, peak]).all() or low < (1 - _OVERSHOOT) * white:
        raise UserError(
            f"its levels run from {low:g} to {peak:g}: scale them to 0 to 1, or save it in 8 bits"
        )
    return white if peak > 0 else usual[-1]


def _is_dark(levels: np.ndarray, white: float) -> bool:
    """Whether 99 % of the levels are under a quarter of white. The two ends may be marks, and don't count."""
    low, peak = levels.min(), levels.max()
    between = (levels > low) & (levels < peak)
    if not between.any():
        return bool(peak < white / 4)
    return bool(np.count_nonzero(between & (levels >= white / 4)) < np.count_nonzero(between) / 100)
