"""The cells of a CSV file. Python's `csv` splits them, and our readers say which delimiter makes sense."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from quotorch._errors import UserError

Row = tuple[int, list[str]]  # its line, and its cells
HEAD_ROWS = 200  # from which the kind of a table and of its columns is told


def rows_of(path: Path, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    """The rows that are not empty, with each cell trimmed and on one line.

    `strict` refuses a stray quote at the start of a cell, which would swallow the rows after it.
    """
    with path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for cells in reader:
                cells = [cell.replace("\n", " ").strip() for cell in cells]
                if any(cells):
                    yield reader.line_num, cells
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text: save it as “CSV UTF-8”") from error
        except csv.Error as error:
            raise UserError(
                f"{path}, line {reader.line_num}: {error}. Look for a quote that is never closed, here or "
                "above, or save the table as Parquet"
            ) from error


def heads_of(path: Path) -> dict[str, list[Row]]:
    """The first rows under each delimiter that people use."""
    return {delimiter: list(islice(rows_of(path, delimiter), HEAD_ROWS)) for delimiter in ",;\t|"}


def key_of(header: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header).lower()
