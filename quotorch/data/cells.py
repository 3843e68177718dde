"""The cells of a CSV file. Python's `csv` splits them, and `sheets.py` says which delimiter makes sense."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from quotorch._errors import UserError

Row = tuple[int, list[str]]  # its first line, and its cells
HEAD_ROWS = 200  # from which the kind of a table and of its columns is told
_LONGEST_CELL = 2**31 - 1
_QUOTING = (
    'put a cell that begins with a quote mark in quotes and double that mark, as in """so", '
    "or save as Parquet"
)


def rows_of(path: Path, delimiter: str, *, quoted: bool = True) -> Iterator[Row]:
    """The rows that are not empty, with each cell trimmed and on one line.

    A stray quote mark swallows the rows up to the next one. So a file is refused if all its cells of several
    lines look like that.
    """
    csv.field_size_limit(_LONGEST_CELL)
    with path.open(encoding="utf-8-sig") as file:
        quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(file, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
        line, swallowing, has_long_cells = 1, None, False
        try:
            for cells in reader:
                if reader.line_num > line and not has_long_cells:
                    has_long_cells = not _are_whole_rows(cells, delimiter)
                    swallowing = swallowing or f"lines {line} to {reader.line_num}"
                cells = [cell.replace("\n", " ").strip() for cell in cells]
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text: save it as “CSV UTF-8”") from error
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line} has a quote that is never closed at the end of its cell ({error} "
                f"in line {reader.line_num}): {_QUOTING}"
            ) from error
    if swallowing and not has_long_cells:
        raise UserError(f"{path}, {swallowing} look like rows, but two quote marks make them one: {_QUOTING}")


def _are_whole_rows(cells: list[str], delimiter: str) -> bool:
    """Whether each line of a row would be a row by itself. A delimiter before a space is punctuation."""
    parting = re.compile(re.escape(delimiter) + ("" if delimiter == "\t" else r"(?!\s)"))
    lines = "\0".join(parting.sub("\0", cell) for cell in cells).split("\n")
    counts = [line.count("\0") for line in lines if line.strip()]
    return (len(cells) > 1 or delimiter == "\t") and min(counts, default=-1) >= len(cells) - 1


def key_of(header: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header).lower()
