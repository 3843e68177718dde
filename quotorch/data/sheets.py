"""A CSV or Parquet file as named columns, of which only the chosen ones are read."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from quotorch._errors import UserError
from quotorch.data.cells import HEAD_ROWS, Row, heads_of, key_of, rows_of
from quotorch.data.columns import LABEL_HEADERS, TEXT_HEADERS, Head, is_number, is_vector

PARQUET_SUFFIXES = (".parquet", ".pq")
_TITLE_ROWS = 10  # at most so many rows stand above the header


class Sheet(Protocol):
    head: Head
    decimal_commas: bool

    def rows(self, places: Sequence[int]) -> Iterator[tuple[str, Sequence[Any]]]:
        """For each row, where it is in the file, in words, and its cells in these columns."""


def open_sheet(path: Path, expected: Sequence[str] = ()) -> Sheet:
    """`expected` are names that the header has, by which it is told from titles above it."""
    return _Parquet(path) if path.suffix.lower() in PARQUET_SUFFIXES else _Csv(path, expected)


def as_text(value: Any) -> str:
    """A cell as a CSV file would have it. Missing values are empty, and 3.0 is 3."""
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


class _Csv:
    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        heads = heads_of(path)
        if not heads[","]:
            raise UserError(f"{path} has no rows of data")
        # A comma may also be a decimal mark, so it loses a tie.
        self._delimiter = max(heads, key=lambda one: (_regularity(heads[one]), one != ","))
        if not _regularity(heads[self._delimiter]):
            self._delimiter = ","
        if path.suffix.lower() == ".txt" and _regularity(heads[self._delimiter]) < len(heads[","]):
            self._delimiter = "\t"  # lines of text, whose commas part nothing
        rows = heads[self._delimiter]
        start, self._header = _header(
            rows,
            {*(key_of(name) for name in expected if not name.isdigit()), *LABEL_HEADERS, *TEXT_HEADERS}
            - {"", "y"},
            usual=path.suffix.lower() != ".txt",
        )
        names = self._header or [str(number + 1) for number in range(len(rows[start][1]))]
        self._skipped = start + bool(self._header)
        body = [cells for _, cells in rows[self._skipped :] if cells != self._header]
        if not body:
            raise UserError(f"{path} has no rows of data")
        columns = [[cells[place] for cells in body if place < len(cells)] for place in range(len(names))]
        self.head = Head(path, names, columns)
        numbers = [cell for column in columns for cell in column if is_number(cell)]
        # 1,234 alone could be a thousand.
        sure = any("," in cell and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in numbers)
        self.decimal_commas = sure and not any("." in cell for cell in numbers)

    def rows(self, places: Sequence[int]) -> Iterator[tuple[str, Sequence[Any]]]:
        path, width, needed = self.head.path, len(self.head.names), max(places) + 1
        for line, cells in islice(rows_of(path, self._delimiter, strict=True), self._skipped, None):
            if any(cells[width:]):
                raise UserError(
                    f"{path}, line {line} has more cells than the header: put quotes round its text"
                )
            if len(cells) < needed:
                raise UserError(
                    f"{path}, line {line} has {len(cells)} of {width} cells: correct or delete it"
                )
            if cells != self._header:
                yield f"line {line}", [cells[place] for place in places]


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0] if rows else 0


def _regularity(rows: list[Row]) -> int:
    """How many rows have the usual number of cells, if that is most of them and more than one cell."""
    width = _usual_width(rows)
    count = sum(len(cells) == width for _, cells in rows)
    return count if width > 1 and 2 * count > len(rows) else 0


def _header(rows: list[Row], known: set[str], *, usual: bool) -> tuple[int, list[str]]:
    """Where the table starts, and its header, which is empty if that row is already data.

    `usual` is whether a file of this kind usually has a header, which settles a doubt.
    """
    width, top = _usual_width(rows), [cells for _, cells in rows[:_TITLE_ROWS]]
    full = [
        place
        for place, cells in enumerate(top)
        if len(cells) == width and sum(map(bool, cells)) >= min(2, width - (not cells[0]))
    ]
    distinct = {tuple(cells) for _, cells in rows if len(cells) == width}
    counts = Counter(entry for cells in distinct for entry in enumerate(cells))

    def is_data(cells: list[str]) -> bool:
        """A word that comes again in its column is a label, and no header."""
        return any(
            is_vector(cell) or (counts[place, cell] > 1 and cell and not is_number(cell))
            for place, cell in enumerate(cells)
        )

    names = [0 if is_data(cells) else len(known.intersection(map(key_of, cells))) for cells in top]
    start = max(full or [0], key=lambda place: names[place])
    first, body = top[start], [cells for _, cells in rows[start + 1 :] if len(cells) == width]
    numbers = [cell for cell in first if is_number(cell)]
    counts_up = (len(numbers) > 1 or not first[0]) and numbers == list(
        map(str, range(len(numbers)))
    )  # as in pandas
    # A word that stands above numbers, lists or repeating labels is their name.
    heads_a_column = any(
        not is_number(cell)
        and (is_number(below[-1]) or is_vector(below[-1]) or 2 * len(set(below)) <= len(below))
        for cell, below in zip(first, zip(*body, strict=True), strict=False)
    )
    like_names = usual and not numbers and all(len(cell.split()) <= 2 for cell in first)
    is_header = names[start] or counts_up or heads_a_column or like_names
    return start, first if is_header and not is_data(first) else []


class _Parquet:
    decimal_commas = False

    def __init__(self, path: Path) -> None:
        self._path = path
        batch = next(self._batches(None, HEAD_ROWS), None)
        if batch is None or not batch.num_rows:
            raise UserError(f"{path} has no rows of data")
        cells = [
            [as_text(cell[:4] if isinstance(cell, list) else cell) for cell in _values(one)]
            for one in batch.columns
        ]
        self.head = Head(path, batch.schema.names, cells)

    def rows(self, places: Sequence[int]) -> Iterator[tuple[str, Sequence[Any]]]:
        names, row = [self.head.names[place] for place in places], 0
        for batch in self._batches(list(dict.fromkeys(names)), 1024):
            for cells in zip(*(_values(batch.column(name)) for name in names), strict=True):
                yield f"row {row}", cells
                row += 1

    def _batches(self, names: list[str] | None, size: int) -> Iterator[Any]:
        import pyarrow
        from pyarrow import parquet

        try:
            with self._path.open("rb") as file:
                fields = parquet.read_schema(file)
                # As dictionaries, so that a long text which many rows repeat is held once.
                texts = [
                    one.name for one in fields if re.fullmatch("(large_)?(string|binary)", str(one.type))
                ]
                yield from parquet.ParquetFile(
                    file, read_dictionary=texts, page_checksum_verification=True
                ).iter_batches(size, columns=names)
        except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
            raise UserError(f"{self._path} is no Parquet file, or is damaged: {error}") from error


def _values(column: Any) -> list[Any]:
    import pyarrow

    if not isinstance(column, pyarrow.DictionaryArray):
        return column.to_pylist()
    places = column.indices.to_pylist()
    known = {place: column.dictionary[place].as_py() for place in set(places) - {None}}
    return [known.get(place) for place in places]
