"""A CSV of image paths and labels, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
import warnings
from pathlib import Path

from quotorch._errors import UserError
from quotorch.data.samples import PARTS, Samples, is_image_name, some_of, tidy

Row = tuple[int, list[str]]  # its line, and its cells

_LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "classid", "target")
_PATH_HEADERS = ("path", "filepath", "imagepath", "file", "filename", "image")


def read_table(path: Path, split: str, labelled: bool) -> Samples:
    header, rows = _header_and_rows(path)
    where = _path_column(path, header, rows)
    which = _label_column(path, header, rows, where, labelled)
    labels: dict[Path, str] = {}
    missing = []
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
        elif labels.setdefault(image, label) != label:
            raise UserError(f"{path}, line {line}: {name} is labelled both {labels[image]!r} and {label!r}")
    if missing:
        raise UserError(
            f"{path} names images that don't exist: {some_of(missing)}. Paths start at its folder"
        )
    _warn_of_near_twins(path, set(labels.values()))
    return Samples.of_images(labels.items())


def _header_and_rows(path: Path) -> tuple[list[str], list[Row]]:
    """The rows from the first image on, and the row before them. Titles above that are skipped."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: save it as “CSV UTF-8”") from error
    # The delimiter is the one that parts the most paths from their neighbours.
    rows = max((_split(path, text, delimiter) for delimiter in ",;\t|"), key=_fitness)
    start = next((index for index, (_, cells) in enumerate(rows) if any(map(is_image_name, cells))), None)
    if start is None:
        raise UserError(
            f"{path} names no image: give it a path and a label column, and save it as “CSV UTF-8”"
        )
    above = [cells for _, cells in rows[:start]]
    named = [cells for cells in above if {*map(_key, cells)} & {*_LABEL_HEADERS, *_PATH_HEADERS}]
    if named and named[-1] is not above[-1]:  # rows between the header and the first image are faulty data
        start = above.index(named[-1]) + 1
    header = rows[start - 1][1] if start else []
    return header if named or sum(map(bool, header)) > 1 else [], rows[start:]


def _rows_of_part(path: Path, header: list[str], rows: list[Row], split: str) -> list[Row]:
    column = next((index for index, cell in enumerate(header) if _key(cell) == "split"), None)
    if column is None or split == "all":
        return rows
    parts = {name: part for part, names in PARTS.items() for name in names}
    for line, cells in rows:
        if cells != header and _key(_cell(cells, column)) not in parts:
            raise UserError(
                f"{path}, line {line}: its split is {_cell(cells, column)!r}, not train, val or test"
            )
    present = {_key(_cell(cells, column)) for _, cells in rows}
    name = next((name for name in PARTS[split] if name in present), None)
    if name is None:
        raise UserError(f"{path} has no row whose split is {split}")
    return [(line, cells) for line, cells in rows if _key(_cell(cells, column)) == name]


def _split(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [" ".join(c.split("\n")).strip() for c in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _fitness(rows: list[Row]) -> tuple[int, int]:
    with_image = [cells for _, cells in rows if any(map(is_image_name, cells))]
    return len(with_image), sum(len(cells) > 1 for _, cells in rows)


def _path_column(path: Path, header: list[str], rows: list[Row]) -> int:
    first = next(cells for _, cells in rows if any(map(is_image_name, cells)))
    columns = [column for column, cell in enumerate(first) if is_image_name(cell)]
    named = [column for name in _PATH_HEADERS for column in columns if _key(_cell(header, column)) == name]
    if len(columns) > 1 and not named:
        raise UserError(f"several columns of {path} hold images: head the right one “path”")
    return (named or columns)[0]


def _label_column(path: Path, header: list[str], rows: list[Row], where: int, labelled: bool) -> int | None:
    for name in _LABEL_HEADERS:
        named = [column for column, cell in enumerate(header) if _key(cell) == name]
        if len(named) > 1:
            raise UserError(f"{path} has {len(named)} columns headed {header[named[0]]!r}: keep one")
        if named:
            return named[0]
    filled = {column for _, cells in rows for column, cell in enumerate(cells) if cell} - {where}
    if header and len(filled) > 1:  # row numbers have no header
        filled = {column for column in filled if _key(_cell(header, column)) not in ("", "split")}
    if len(filled) != 1 and labelled:
        raise UserError(
            f"{path} has {len(filled)} columns beside its paths: head the one of the classes “label”"
        )
    return filled.pop() if len(filled) == 1 else None


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _key(header: str) -> str:
    return re.sub(r"[\W_]", "", header).lower()


def _located(folder: Path, name: str) -> Path | None:
    """A table may come from Windows, or spell an accent in another way than the disk does."""
    forward = name.replace("\\", "/")
    spellings = (
        folder / one for one in (name, forward, tidy(forward), unicodedata.normalize("NFD", forward))
    )
    return next((path for path in spellings if path.is_file()), None)


def _warn_of_near_twins(path: Path, labels: set[str]) -> None:
    seen: dict[str, str] = {}
    for label in sorted(labels):
        plain = unicodedata.normalize("NFKC", label).casefold().removesuffix(".0")
        twin = seen.setdefault(re.sub(r"[\s\0_]|\.$", "", plain), label)
        if twin != label:
            warnings.warn(f"{path} has both {twin!r} and {label!r}, which count as two classes", stacklevel=1)
            return
