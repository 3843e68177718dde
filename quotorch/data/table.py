"""A table of image paths and labels, as people and spreadsheets save it."""

import os
import unicodedata
import warnings
from dataclasses import replace
from itertools import islice
from pathlib import Path

from quotorch._errors import UserError
from quotorch.data.cells import HEAD_ROWS, Row, heads_of, key_of, rows_of
from quotorch.data.columns import ROLE_HEADERS, Head
from quotorch.data.notes import merged, note_columns, relative_id
from quotorch.data.samples import (
    GUESSED,
    PARTS,
    Columns,
    Samples,
    is_image_name,
    some_of,
    tidy,
    warn_of_near_twins,
)
from quotorch.data.sheets import PARQUET_SUFFIXES, as_text, open_sheet

_LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "classid", "target")
_NO_LABELS = ("", "split", *ROLE_HEADERS)
_PATH_HEADERS = ("path", "filepath", "imagepath", "file", "filename", "image")


def lists_images(path: Path, *, on_disk: bool = True) -> bool:
    """Whether a table's rows name image files. A text that happens to end in ".png" is not enough.

    With `on_disk`, a doubt is settled by whether the first such file exists.
    """
    rows = _parquet_rows(path, HEAD_ROWS) if _is_parquet(path) else max(heads_of(path).values(), key=_fitness)
    names = [name for _, cells in rows for name in list(filter(is_image_name, cells))[:1]]
    return bool(names) and (
        2 * len(names) >= len(rows) - 1 or (on_disk and bool(_located(path.parent, names[0])))
    )


def read_table(
    path: Path,
    split: str,
    labelled: bool,
    given: Columns = GUESSED,
    before: Columns = GUESSED,
    *,
    with_notes: bool = False,
) -> Samples:
    header, rows = _header_and_rows(path, [*given.names(), *before.names()])
    head = Head(path, header, [[_cell(row, at) for _, row in rows[:HEAD_ROWS]] for at in range(len(header))])
    known = [name if name and head.places(name) else None for name in (before.path, before.label)]
    columns = Columns(path=given.path or known[0], label=given.label or known[1])
    where = head.find(columns.path, "--path-column") if columns.path else _path_column(path, header, rows)
    if columns.label:
        which: int | None = head.find(columns.label, "--label-column")
    else:
        which = _label_column(path, header, rows, where, labelled)
    noted = (
        note_columns(head, given.id, [_cell(header, where), _cell(header, which)], before.id)
        if with_notes
        else {}
    )
    labels: dict[Path, str] = {}
    listed, missing = [], []
    for line, cells in _rows_of_part(path, header, rows, split):
        if cells == header:
            continue
        name, label = _cell(cells, where), tidy(_cell(cells, which))
        if not is_image_name(name):
            raise UserError(f"{path}, line {line}: {name!r} is no image's path. Correct or delete the line")
        if header and any(cells[len(header) :]):
            raise UserError(f"{path}, line {line} has more cells than the header: put quotes round the label")
        if labelled and not label:
            raise UserError(f"{path}, line {line}: {name} has no label")
        image = _located(path.parent, name)
        if image is None:
            missing.append(f"{name} (line {line})")
            continue
        if labels.setdefault(image, label) != label:
            fault = f"{path}, line {line}: {name} is labelled both {labels[image]!r} and {label!r}"
            if not with_notes:
                raise UserError(fault)
            warnings.warn(fault, stacklevel=1)  # `audit` lists it
        if with_notes:
            own = {role: tidy(_cell(cells, place)) for role, place in noted.items()}
            listed.append((image, label, {"id": relative_id(image, path.parent)} | own))
    if missing:
        raise UserError(
            f"{path} names images that don't exist: {some_of(missing)}. Paths start at its folder"
            + (". To read its other columns, name them: see --help" if len(header) > 2 else "")
        )
    warn_of_near_twins(path, set(labels.values()))
    if not with_notes:
        return Samples.of_images(labels.items())
    return replace(Samples.of_images(*merged(listed)), id_column=_cell(header, noted.get("id")) or None)


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in PARQUET_SUFFIXES


def _parquet_rows(path: Path, most: int | None = None) -> list[Row]:
    """As the lines of a CSV file, with the header first. Columns of lists are left empty."""
    sheet = open_sheet(path)
    rows = (cells for _, cells in islice(sheet.rows(range(len(sheet.head.names))), most))
    texts = (["" if isinstance(cell, list) else as_text(cell) for cell in cells] for cells in rows)
    return list(enumerate([sheet.head.names, *texts], 1))


def _header_and_rows(path: Path, expected: list[str]) -> tuple[list[str], list[Row]]:
    """The rows from the first image on, and the row before them. Titles above that are skipped."""
    if _is_parquet(path):
        rows = _parquet_rows(path)
    else:  # the delimiter is the one that parts the most paths from their neighbours
        heads = heads_of(path)
        rows = list(rows_of(path, max(heads, key=lambda delimiter: _fitness(heads[delimiter]))))
    start = next((index for index, (_, cells) in enumerate(rows) if any(map(is_image_name, cells))), None)
    if start is None:
        raise UserError(
            f"{path} names no image: give it a path and a label column, and save it as “CSV UTF-8”"
        )
    known = {*_LABEL_HEADERS, *_PATH_HEADERS, *map(key_of, expected)}
    above = [cells for _, cells in rows[:start]]
    named = [cells for cells in above if {*map(key_of, cells)} & known]
    if named and named[-1] is not above[-1]:  # rows between the header and the first image are faulty data
        start = above.index(named[-1]) + 1
    header = rows[start - 1][1] if start else []
    return header if named or sum(map(bool, header)) > 1 else [], rows[start:]


def _rows_of_part(path: Path, header: list[str], rows: list[Row], split: str) -> list[Row]:
    column = next((index for index, cell in enumerate(header) if key_of(cell) == "split"), None)
    if column is None or split == "all":
        return rows
    parts = {name: part for part, names in PARTS.items() for name in names}
    for line, cells in rows:
        if cells != header and key_of(_cell(cells, column)) not in parts:
            raise UserError(
                f"{path}, line {line}: its split is {_cell(cells, column)!r}, not train, val or test"
            )
    present = {key_of(_cell(cells, column)) for _, cells in rows}
    name = next((name for name in PARTS[split] if name in present), None)
    if name is None:
        raise UserError(f"{path} has no row whose split is {split}")
    return [(line, cells) for line, cells in rows if key_of(_cell(cells, column)) == name]


def _fitness(rows: list[Row]) -> tuple[int, int]:
    with_image = [cells for _, cells in rows if any(map(is_image_name, cells))]
    return len(with_image), sum(len(cells) > 1 for _, cells in rows)


def _path_column(path: Path, header: list[str], rows: list[Row]) -> int:
    first = next(cells for _, cells in rows if any(map(is_image_name, cells)))
    columns = [column for column, cell in enumerate(first) if is_image_name(cell)]
    named = [column for name in _PATH_HEADERS for column in columns if key_of(_cell(header, column)) == name]
    if len(columns) > 1 and not named:
        raise UserError(
            f"several columns of {path} hold images: head the right one “path”, or give --path-column"
        )
    return (named or columns)[0]


def _label_column(path: Path, header: list[str], rows: list[Row], where: int, labelled: bool) -> int | None:
    for name in _LABEL_HEADERS:
        named = [column for column, cell in enumerate(header) if key_of(cell) == name]
        if len(named) > 1:
            raise UserError(f"{path} has {len(named)} columns headed {header[named[0]]!r}: keep one")
        if named:
            return named[0]
    filled = {column for _, cells in rows for column, cell in enumerate(cells) if cell} - {where}
    if header and len(filled) > 1:  # row numbers have no header
        filled = {column for column in filled if key_of(_cell(header, column)) not in _NO_LABELS}
    if len(filled) > 1:
        filled = {column for column in filled if key_of(_cell(header, column)) != "id"}
    if len(filled) != 1 and labelled:
        raise UserError(
            f"{path} has {len(filled)} columns beside its paths: head the one of the classes “label”"
            + (f", or give --label-column one of {some_of(list(map(repr, header)), 12)}" if header else "")
        )
    return filled.pop() if len(filled) == 1 else None


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _located(folder: Path, name: str) -> Path | None:
    """A table may come from Windows, or spell an accent in another way than the disk does."""
    forward = name.replace("\\", "/")
    spellings = (
        folder / one for one in (name, forward, tidy(forward), unicodedata.normalize("NFD", forward))
    )
    return next((path for path in spellings if os.path.isfile(path)), None)
