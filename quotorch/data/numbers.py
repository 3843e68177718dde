"""The features of a table's row, from its cells."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from quotorch._util.errors import UserError
from quotorch.data.columns import TRUTHS, Head, entries_of, is_number
from quotorch.data.samples import Columns
from quotorch.data.sheets import as_text

_MISSING = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "?", "-")


def has_decimal_commas(head: Head, names: Sequence[str]) -> bool:
    """Whether more of the first cells have a decimal comma than a point. 1,234 may be a thousand."""
    wanted = set(names)
    cells = [
        cell for name, column in zip(head.names, head.cells, strict=True) if name in wanted for cell in column
    ]
    commas = [cell for cell in cells if "," in cell and is_number(cell)]
    is_sure = any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
    return is_sure and len(commas) > sum("." in cell for cell in cells)


def features_in(cells: Sequence[Any], columns: Columns, where: str, *, decimal_commas: bool) -> np.ndarray:
    """`cells` are those of the feature columns, or the one of the embedding."""
    if columns.embedding is not None:
        cells = cells[0] if isinstance(cells[0], list) else entries_of(as_text(cells[0]))
        if not cells:
            raise UserError(f"{where} has no embedding in the column {columns.embedding!r}")
    values = cells
    if decimal_commas:  # a point may then part thousands, so it makes a cell no number
        values = [
            cell.replace(".", "?").replace(",", ".") if isinstance(cell, str) else cell for cell in cells
        ]
    numbers = _as_numbers(values)
    if numbers is None:  # True and False are features too
        values = [TRUTHS.get(str(cell).lower(), cell) for cell in values]
        numbers = _as_numbers(values)
    if numbers is None:
        place = next((place for place, cell in enumerate(values) if _as_numbers([cell]) is None), 0)
        column, cell = columns.embedding or columns.features[place], as_text(cells[place])[:40]
        raise UserError(f"{where} has {cell!r} in the column {column!r}, {_fault(cell, decimal_commas)}")
    return numbers


def _fault(cell: str, decimal_commas: bool) -> str:
    if cell == "...":
        return "so it was saved shortened: save it as Parquet"
    if cell.lower() in _MISSING:
        return (
            "so a value is missing: fill in such cells, as scikit-learn's SimpleImputer does, "
            "or name the other columns with --feature-columns"
        )
    if decimal_commas and is_number(cell) and "." in cell:
        return (
            "where other cells have a decimal comma: write it with a comma, or with no mark between thousands"
        )
    if not re.search(r"\d|^[-+]?inf(inity)?$", cell.lower()):
        return (
            "which is a word: correct it or, for a column of categories, encode them as numbers, as "
            "scikit-learn's OneHotEncoder does, or name the other columns with --feature-columns"
        )
    return "which is no plain, finite number: write it as -1234.5, with no currency, unit or other mark"


def _as_numbers(cells: Sequence[Any]) -> np.ndarray | None:
    try:
        with np.errstate(over="ignore"):
            numbers = np.array(cells, dtype=np.float64).astype(np.float32)
    except (ValueError, TypeError):
        return None
    numbers = numbers[0] if numbers.shape[:-1] == (1,) else numbers  # a batch of one
    return numbers if numbers.ndim == 1 and np.isfinite(numbers).all() else None
