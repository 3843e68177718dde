"""The file of labels that goes with an .npy of features."""

from pathlib import Path

from quotorch._errors import UserError
from quotorch.data.arrays import as_texts, load_npy
from quotorch.data.cells import key_of, rows_of
from quotorch.data.columns import LABEL_HEADERS
from quotorch.data.notes import note_columns
from quotorch.data.samples import Columns, tidy
from quotorch.data.sheets import PARQUET_SUFFIXES, as_text, open_sheet


def read_labels(path: Path, count: int, column: str | None) -> list[str]:
    """An .npy, a text file with a label on each line, or a table. It must have `count` labels."""
    if not path.is_file():
        raise UserError(f"--labels is {path}, which is no file")
    if path.suffix.lower() == ".npy":
        return as_texts(load_npy(path), count, f"labels in {path}")
    if path.suffix.lower() not in (".csv", ".tsv", *PARQUET_SUFFIXES):
        labels = [" ".join(cells) for _, cells in rows_of(path, "\t")]
    elif path.suffix.lower() not in PARQUET_SUFFIXES and len(open_sheet(path).head.names) == 1:
        labels = [",".join(cells) for _, cells in rows_of(path, ",")]
    else:
        labels = _column(path, column)
    # A first line that never comes again is a header, if it sounds like one or is one too many.
    if (
        labels
        and labels.count(labels[0]) == 1
        and (len(labels) == count + 1 or key_of(labels[0]) in LABEL_HEADERS[:-1])
    ):
        del labels[0]
    elif len(labels) == count + 1 and labels[0] == "0" and path.suffix.lower() == ".csv":
        del labels[0]  # what pandas calls a column without a name
    if len(labels) != count:
        raise UserError(
            f"{path} has {len(labels):,} labels for {count:,} rows of features: give one for each"
        )
    if not all(labels):
        raise UserError(f"{path} has no label for row {labels.index('')}")
    return [tidy(label) for label in labels]


def read_notes(path: Path, count: int, columns: Columns) -> dict[str, list[str]]:
    """What a table of labels says beside them, such as ids."""
    if path.suffix.lower() not in (".csv", ".tsv", *PARQUET_SUFFIXES):
        return {}
    sheet = open_sheet(path, columns.names())
    noted = note_columns(sheet.head, columns.id, [columns.label or ""]) if len(sheet.head.names) > 1 else {}
    rows = [cells for _, cells in sheet.rows(list(noted.values()))] if noted else []
    notes = {role: [tidy(as_text(cells[at])) for cells in rows] for at, role in enumerate(noted)}
    return notes if len(rows) == count else {}


def _column(path: Path, column: str | None) -> list[str]:
    sheet = open_sheet(path, [column or ""])
    head = sheet.head
    headed = [place for place, name in enumerate(head.names) if name]
    places = [place for place in headed if key_of(head.names[place]) in LABEL_HEADERS] or headed
    if column is None and len(places) != 1:
        raise UserError(
            f"it is unclear which column of {path} has the labels. Give --label-column one of "
            f"{head.listed(places)}"
        )
    place = places[0] if column is None else head.find(column, "--label-column")
    return [as_text(cells[0]) for _, cells in sheet.rows([place])]
