"""The cells of a CSV file. Python's `csv` splits them, and `sheets.py` says which delimiter makes sense."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from quotorch._util.errors import UserError

Row = tuple[int, list[str]]  # its first line, and its cells
HEAD_ROWS = 200  # from which the kind of a table and of its columns is told
_LONGEST_CELL = 2**31 - 1
_QUOTING = (
    'put a cell that begins with a quote mark in quotes and double that mark, as in """so", '
    "or save as Parquet"
)


def rows_of(path: Path, delimiter: str, *, quoted: bool = True) -> Iterator[Row]:
    """The rows that are not empty, with each cell trimmed and on one line."""
    several: dict[str, list[str]] = {}  # the first rows that take several lines
    for first, last, cells in _parsed(path, delimiter, quoted):
        if last > first and len(several) < HEAD_ROWS:
            several[f"lines {first} to {last}"] = cells
        cells = [cell.replace("\n", " ").strip() for cell in cells]
        if any(cells):
            yield first, cells
    if several:
        _refuse_swallowed_rows(path, delimiter, several)


def _parsed(path: Path, delimiter: str, quoted: bool) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's first line, its last line and its cells."""
    csv.field_size_limit(_LONGEST_CELL)
    with path.open(encoding="utf-8-sig") as file:
        quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(file, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
        line = 1
        try:
            for cells in reader:
                yield line, reader.line_num, cells
                line = reader.line_num + 1
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text: save it as “CSV UTF-8”") from error
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line} has a quote that is never closed at the end of its cell ({error} "
                f"in line {reader.line_num}): {_QUOTING}"
            ) from error


def _refuse_swallowed_rows(path: Path, delimiter: str, several: dict[str, list[str]]) -> None:
    """A stray quote mark swallows the rows up to the next one. The lines of such a cell look like rows.

    They hold a cell that other rows hold too, such as a label, or they have as many cells as a row. Among
    many true cells of several lines, a few do so by chance.
    """
    rows = _parsed(path, delimiter, quoted=True)
    known = Counter(cell.strip() for *_, cells in rows for cell in cells if 0 < len(cell) < 100)
    has_labels = max(known.values(), default=0) > 1
    parting = re.compile(re.escape(delimiter) + ("" if delimiter == "\t" else r"(?!\s)"))  # not punctuation

    def look_like_rows(cells: list[str]) -> bool:
        lines = [line for line in delimiter.join(cells).split("\n") if line.strip()]
        labelled = sum(
            delimiter in line and any(part.strip() in known for part in line.split(delimiter))
            for line in lines
        )
        whole = all(len(parting.findall(line)) >= len(cells) - 1 for line in lines)
        is_telling = delimiter == "\t" or (len(cells) > 1 and (len(lines) > 2 or not has_labels))
        return len(lines) > 1 and ((has_labels and labelled >= 0.75 * len(lines)) or (whole and is_telling))

    swallowed = [place for place, cells in several.items() if look_like_rows(cells)]
    if 10 * len(swallowed) > len(several):
        raise UserError(
            f"{path}, {swallowed[0]} look like rows, but two quote marks make them one: {_QUOTING}"
        )


def key_of(header: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header).lower()
