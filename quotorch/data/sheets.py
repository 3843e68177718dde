"""A CSV or Parquet file as named columns, of which only the chosen ones are read."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from quotorch._util.errors import UserError
from quotorch.data.cells import HEAD_ROWS, Row, key_of, rows_of
from quotorch.data.columns import LABEL_HEADERS, PATH_HEADERS, TEXT_HEADERS, Head, is_number, is_vector
from quotorch.data.samples import is_image_name

PARQUET_SUFFIXES = (".parquet", ".pq")
_SPARK_VECTOR = {"type", "size", "indices", "values"}
_TITLE_ROWS = 10  # at most so many rows stand above the header


class Sheet(Protocol):
    head: Head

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
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return str(int(value) if is_whole else value).strip()


class _Csv:
    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        self._delimiter, self._quoted = _dialect(path)
        rows = list(islice(rows_of(path, self._delimiter, quoted=self._quoted), HEAD_ROWS))
        if not rows:
            raise UserError(f"{path} has no rows of data")
        known = {*(key_of(name) for name in expected if not name.isdigit()), *LABEL_HEADERS, *TEXT_HEADERS}
        if any(map(is_image_name, rows[-1][1])):
            known |= {*PATH_HEADERS}
        start, self._header = _header(rows, known - {"", "y"}, usual=path.suffix.lower() != ".txt")
        names = self._header or [str(number + 1) for number in range(len(rows[start][1]))]
        self._skipped = start + bool(self._header)
        body = [cells for _, cells in rows[self._skipped :] if cells != self._header]
        if not body:
            raise UserError(f"{path} has no rows of data")
        columns = [[cells[place] for cells in body if place < len(cells)] for place in range(len(names))]
        self.head = Head(path, names, columns)

    def rows(self, places: Sequence[int]) -> Iterator[tuple[str, Sequence[Any]]]:
        path, width, needed = self.head.path, len(self.head.names), max(places) + 1
        for line, cells in islice(rows_of(path, self._delimiter, quoted=self._quoted), self._skipped, None):
            if any(cells[width:]):
                raise UserError(
                    f"{path}, line {line} has more cells than the header: put quotes round a cell that holds "
                    f"{self._delimiter!r}"
                )
            if len(cells) < needed:
                raise UserError(
                    f"{path}, line {line} has {len(cells)} of {width} cells: correct or delete it"
                )
            if cells != self._header:
                yield f"line {line}", [cells[place] for place in places]


def _dialect(path: Path) -> tuple[str, bool]:
    """The delimiter that gives the most rows one width, and whether quote marks enclose cells."""
    heads: dict[str, list[Row]] = {delimiter: [] for delimiter in ";\t|,"}  # a decimal comma loses a tie
    for delimiter, rows in heads.items():
        with contextlib.suppress(UserError):  # the rows before a fault count, and reading names the fault
            rows.extend(islice(rows_of(path, delimiter), HEAD_ROWS))
    best, suffix = max(heads, key=lambda one: _regularity(heads[one])), path.suffix.lower()
    if suffix == ".txt" and _regularity(heads[best]) < max(1, *map(len, heads.values())):
        return "\t", False  # lines of text, whose commas and quotes are their own
    return best if _regularity(heads[best]) else "\t" if suffix == ".tsv" else ",", True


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
        len(cells) == width
        and (sum(map(bool, cells)) >= min(2, width - (not cells[0])) or any(map(is_image_name, cells)))
        for cells in top
    ]
    distinct = {tuple(cells) for _, cells in rows if len(cells) == width}
    counts = Counter(entry for cells in distinct for entry in enumerate(cells))

    def is_data(cells: list[str]) -> bool:
        """A word that comes again in its column is a label, and no header."""
        return any(
            is_vector(cell)
            or is_image_name(cell)
            or (counts[place, cell] > 1 and cell and not is_number(cell))
            for place, cell in enumerate(cells)
        )

    names = [0 if is_data(cells) else len(known.intersection(map(key_of, cells))) for cells in top]
    starts = [at for at, cells in enumerate(top) if full[at] or (names[at] and sum(map(bool, cells)) > 1)]
    start = max(starts or [0], key=lambda place: (names[place], full[place]))
    first, body = top[start], [cells for _, cells in rows[start + 1 :] if len(cells) == width]
    numbers = [cell for cell in first if is_number(cell)]
    counts_up = (len(numbers) > 1 or not first[0]) and numbers == list(
        map(str, range(len(numbers)))
    )  # as in pandas
    # A word that stands above numbers, lists, images or repeating labels is their name.
    heads_a_column = any(
        not is_number(cell)
        and (
            is_number(below[-1])
            or is_vector(below[-1])
            or is_image_name(below[-1])
            or 2 * len(set(below)) <= len(below)
        )
        for cell, below in zip(first, zip(*body, strict=True), strict=False)
    )
    like_names = usual and not numbers and all(len(cell.split()) <= 2 for cell in first)
    is_header = names[start] or counts_up or heads_a_column or like_names
    return start, first if is_header and not is_data(first) else []


class _Parquet:
    def __init__(self, path: Path) -> None:
        self._path = path
        batch = next(self._batches(None, HEAD_ROWS), None)
        if batch is None or not batch.num_rows:
            raise UserError(f"{path} has no rows of data")
        self._class_labels = _class_label_columns(batch.schema.metadata or {})
        cells: list[list[str]] = [[] for _ in batch.columns]
        for place, column in enumerate(cells):
            with contextlib.suppress(UserError):  # it matters only if the column is used
                values = self._values(batch, place)
                column += [as_text(cell[:4] if isinstance(cell, list) else cell) for cell in values]
        self.head = Head(path, batch.schema.names, cells)

    def rows(self, places: Sequence[int]) -> Iterator[tuple[str, Sequence[Any]]]:
        names, row = [self.head.names[place] for place in places], 0
        for batch in self._batches(list(dict.fromkeys(names)), 1024):
            for cells in zip(*(self._values(batch, name) for name in names), strict=True):
                yield f"row {row}", cells
                row += 1

    def _values(self, batch: Any, key: int | str) -> list[Any]:
        import pyarrow

        column, name = batch.column(key), batch.schema.field(key).name
        try:
            if isinstance(column, pyarrow.DictionaryArray):
                places = column.indices.to_pylist()
                known = {place: column.dictionary[place].as_py() for place in set(places) - {None}}
                return [known.get(place) for place in places]
            values = column.to_pylist()
            if isinstance(column, pyarrow.StructArray) and {one.name for one in column.type} == _SPARK_VECTOR:
                return [vector and _dense(vector) for vector in values]
        except (OverflowError, ValueError, TypeError, IndexError, KeyError) as error:
            raise UserError(f"the column {name!r} of {self._path} can't be read: {error}") from error
        return [None if one == -1 else one for one in values] if name in self._class_labels else values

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


def _class_label_columns(metadata: dict[bytes, bytes]) -> set[str]:
    """Those of Hugging Face's type `ClassLabel`, in which −1 means "no label"."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {
            name
            for name, one in features.items()
            if isinstance(one, dict) and one.get("_type") == "ClassLabel"
        }
    return set()


def _dense(vector: dict[str, Any]) -> list[float]:
    if vector["indices"] is None:
        return vector["values"]
    entries = [0.0] * vector["size"]
    for place, value in zip(vector["indices"], vector["values"], strict=True):
        entries[place] = value
    return entries
