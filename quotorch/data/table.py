"""The samples of a table: a row for each image file, text, embedding or set of numbers."""

import os
import unicodedata
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quotorch._util.errors import UserError
from quotorch.data.cells import key_of
from quotorch.data.columns import ID_HEADERS, choose_columns, note_columns
from quotorch.data.labels import checked_labels, checked_names
from quotorch.data.notes import merged, part_named, relative_id
from quotorch.data.numbers import features_in, has_decimal_commas
from quotorch.data.samples import Columns, Samples, is_image_name, some_of, tidy
from quotorch.data.sheets import Sheet, as_text, open_sheet

# Is told each row's columns and its text, image name or features. It may refuse the table.
RowCheck = Callable[[Columns, Any], None]


@dataclass
class _Rows:
    inputs: list[Any] = field(default_factory=list)  # texts, the names of images, or arrays
    places: list[str] = field(default_factory=list)  # such as "line 5"
    notes: dict[str, list[str]] = field(default_factory=dict)  # and the labels, under "label"


def read_table(
    path: Path,
    split: str,
    labelled: bool,
    given: Columns,
    before: Columns,
    check_row: RowCheck | None = None,
    *,
    with_notes: bool = False,
    exact_labels: bool = False,
) -> Samples:
    sheet = open_sheet(path, [*given.names(), *before.names()])
    columns = choose_columns(sheet.head, given, before, labelled=labelled)
    noted = note_columns(sheet.head, columns, given.id, before.id)
    part = None
    if split != "all" and "split" in noted:  # the other parts may lack their labels or their files
        part = part_named({key_of(as_text(cell)) for _, (cell,) in sheet.rows([noted["split"]])}, split, path)
    beside = {role: at for role, at in noted.items() if with_notes or role in ("split", "group")}
    if columns.label is not None:
        beside["label"] = sheet.head.find(columns.label, "--label-column")
    rows = _read(sheet, columns, beside, part, check_row)

    def where(row: int) -> str:
        return f"{path}, {rows.places[row]}"

    notes, id_column = rows.notes, sheet.head.names[beside["id"]] if "id" in beside else None
    labels = notes.pop("label", [""] * len(rows.inputs))
    labels = checked_labels(labels, where, required=labelled, exact=exact_labels)
    if "group" in notes:
        notes["group"] = checked_names(notes["group"], "group", where)
    if id_column is not None:
        notes["id"] = checked_names(notes["id"], "id", where)
        is_guess = not (given.id or before.id or key_of(id_column) in ID_HEADERS)
        if is_guess and len(set(notes["id"])) < len(labels):  # the guess saw only the first rows
            del notes["id"]
            id_column = None
    if columns.path is not None:
        samples = _of_images(path, rows, labels, with_notes)
    elif columns.text is not None:
        samples = Samples(rows.inputs, labels, is_text=True, notes=notes)
    else:
        names = [f"row {row}" for row in notes["row"]]
        samples = Samples(names, labels, torch.from_numpy(np.stack(rows.inputs)), notes=notes)
        if labelled and columns.features and not given.features and not before.features:
            _refuse_copies_of_the_label(samples, columns, path)
    samples = replace(samples, columns=columns, id_column=id_column)
    return samples if with_notes else samples.for_training()


def _read(
    sheet: Sheet, columns: Columns, beside: dict[str, int], part: str | None, check_row: RowCheck | None
) -> _Rows:
    head, inputs = sheet.head, columns.inputs()
    rows, commas = (
        _Rows(notes={role: [] for role in (*beside, "row")}),
        has_decimal_commas(head, columns.features),
    )
    places = [*(head.find(name, "reading") for name in inputs), *beside.values()]
    for row, (place, cells) in enumerate(sheet.rows(places)):
        notes = {role: tidy(as_text(cell)) for role, cell in zip(beside, cells[len(inputs) :], strict=True)}
        if part is not None and key_of(notes["split"]) != part:
            continue
        where = f"{head.path}, {place}"
        value: str | np.ndarray
        if columns.path is None and columns.text is None:
            value = features_in(cells[: len(inputs)], columns, where, decimal_commas=commas)
            if rows.inputs and len(value) != len(rows.inputs[0]):
                raise UserError(
                    f"{where} has {len(value)} numbers, and the first row has {len(rows.inputs[0])}"
                )
        elif not (value := tidy(as_text(cells[0])) if columns.path is None else as_text(cells[0])):
            what = "text" if columns.path is None else "image"
            raise UserError(
                f"{where} has no {what} in the column {inputs[0]!r}: fill it in, or delete the row"
            )
        if check_row is not None:
            check_row(columns, value)
        rows.inputs.append(value)
        rows.places.append(place)
        for role, note in (*notes.items(), ("row", str(row))):
            rows.notes[role].append(note)
    if not rows.inputs:
        raise UserError(f"{head.path} has no rows of data")
    return rows


def _of_images(path: Path, rows: _Rows, labels: list[str], with_notes: bool) -> Samples:
    """Rows that name one image are one sample, unless their ids or their labels differ."""
    images, missing = [], []
    label_of: dict[Path, str] = {}
    for name, label, place in zip(rows.inputs, labels, rows.places, strict=True):
        if not is_image_name(name):
            raise UserError(
                f"{path}, {place}: {name!r} is no image of a format that is read, such as JPEG or PNG"
            )
        if (image := _located(path.parent, name)) is None:
            missing.append(f"{name} ({place})")
            continue
        images.append(image)
        if label_of.setdefault(image, label) != label:
            fault = f"{path}, {place}: {name} is labelled both {label_of[image]!r} and {label!r}"
            if not with_notes:
                raise UserError(fault)
            warnings.warn(fault, stacklevel=1)  # `audit` lists it
    if missing:
        raise UserError(
            f"{path} names images that don't exist: {some_of(missing)}. Paths start at its folder. "
            "To read other columns, name them: see --help"
        )
    ids = {"id": [relative_id(image, path.parent) for image in images]}
    return Samples.of_images(*merged(images, labels, ids | rows.notes))


def _located(folder: Path, name: str) -> Path | None:
    """A table may come from Windows, or spell an accent in another way than the disk does."""
    forward = name.replace("\\", "/")
    spellings = (
        folder / one for one in (name, forward, tidy(forward), unicodedata.normalize("NFD", forward))
    )
    return next((path for path in spellings if os.path.isfile(path)), None)


def _refuse_copies_of_the_label(samples: Samples, columns: Columns, path: Path) -> None:
    """A column that numbers the classes would give perfect scores, and a useless model."""
    assert samples.features is not None
    codes, features = samples.codes(), samples.features
    one_of_each = torch.empty(int(codes.max()) + 1, features.shape[1]).index_copy_(0, codes, features)
    if 2 * len(one_of_each) > len(codes) or len(one_of_each) < 2:
        return
    for place in (one_of_each[codes] == features).all(0).nonzero()[:, 0].tolist():
        if len(one_of_each[:, place].unique()) == len(one_of_each):
            raise UserError(
                f"the column {columns.features[place]!r} of {path} only repeats the label: "
                "delete it, or name the features with --feature-columns"
            )
