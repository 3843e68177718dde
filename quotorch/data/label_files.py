"""The file of labels that goes with an .npy of features."""

from dataclasses import replace
from pathlib import Path

from quotorch._util.errors import UserError
from quotorch.data.arrays import as_texts, load_npy
from quotorch.data.cells import key_of, rows_of
from quotorch.data.columns import LABEL_HEADERS, choose_label, note_columns
from quotorch.data.samples import Columns, Samples, tidy
from quotorch.data.sheets import PARQUET_SUFFIXES, Sheet, as_text, open_sheet


def read_label_file(path: Path, samples: Samples, columns: Columns, usual_ids: str | None) -> Samples:
    """The samples with their labels: from an .npy, a text file with one on each line, or a table."""
    if not path.is_file():
        raise UserError(f"--labels is {path}, which is no file")
    suffix, count = path.suffix.lower(), len(samples)
    sheet = open_sheet(path, columns.names()) if suffix in (".csv", ".tsv", *PARQUET_SUFFIXES) else None
    if sheet is not None and (len(sheet.head.names) > 1 or suffix in PARQUET_SUFFIXES or columns.names()):
        labelled = _from_table(sheet, samples, columns, usual_ids)
    elif columns.names():
        raise UserError(f"{path} is no table, so it has no columns to name: drop the option")
    elif suffix == ".npy":
        labelled = replace(samples, labels=as_texts(load_npy(path), count, f"labels in {path}"))
    else:
        labelled = replace(samples, labels=_from_lines(path, count))
    if len(labelled.labels) != count:
        raise UserError(
            f"{path} has {len(labelled.labels):,} labels for {count:,} rows of features: give one for each"
        )
    return labelled


def _from_lines(path: Path, count: int) -> list[str]:
    """A first line that never comes again is a header, if it sounds like one or is one too many."""
    labels = [tidy(" ".join(cells)) for _, cells in rows_of(path, "\t")]
    first, is_one_more = next(iter(labels), ""), len(labels) == count + 1
    is_header = labels.count(first) == 1 and (is_one_more or key_of(first) in LABEL_HEADERS[:-1])
    is_unnamed = is_one_more and first == "0" and path.suffix.lower() == ".csv"  # as pandas heads a column
    return labels[is_header or is_unnamed :]


def _from_table(sheet: Sheet, samples: Samples, columns: Columns, usual_ids: str | None) -> Samples:
    head = sheet.head
    label = choose_label(head, columns, labelled=True, inputs_known=True)
    assert label is not None
    places = note_columns(
        head, Columns(label=head.names[label], group=columns.group), columns.id, usual_ids
    ) | {"label": label}
    rows = [cells for _, cells in sheet.rows(list(places.values()))]
    notes = {role: [tidy(as_text(cells[at])) for cells in rows] for at, role in enumerate(places)}
    id_column = head.names[places["id"]] if "id" in places else None
    return replace(samples, labels=notes.pop("label"), notes=notes, id_column=id_column)
