"""A table whose rows are the samples themselves: text, an embedding, or columns of numbers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quotorch._errors import UserError
from quotorch.data.cells import key_of
from quotorch.data.columns import TRUTHS, choose_columns, entries_of
from quotorch.data.notes import note_columns, numbered
from quotorch.data.samples import PARTS, Columns, Samples, some_of, tidy, warn_of_near_twins
from quotorch.data.sheets import Sheet, as_text, open_sheet

SizeCheck = Callable[
    [int, int, bool], None
]  # is told the rows so far, this one's length and whether it is text


def read_records(
    path: Path,
    split: str,
    labelled: bool,
    given: Columns,
    before: Columns,
    check_size: SizeCheck | None = None,
    *,
    with_notes: bool = False,
) -> Samples:
    sheet = open_sheet(path, [*given.names(), *before.names()])
    head, columns = sheet.head, choose_columns(sheet.head, given, before, labelled=labelled)
    inputs = columns.features or [name for name in (columns.text, columns.embedding) if name is not None]
    extras = {
        "label": columns.label,
        "split": next((name for name in head.names if key_of(name) == "split"), None),
    }
    beside = {role: name for role, name in extras.items() if name is not None}
    if with_notes:
        beside |= {
            role: head.names[at]
            for role, at in note_columns(head, given.id, columns.names(), before.id).items()
        }
    values: list[Any] = []
    others: dict[str, list[str]] = {role: [] for role in beside}
    for where, cells in sheet.rows([head.find(name, "reading") for name in (*inputs, *beside.values())]):
        where = f"{path}, {where}"
        for role, cell in zip(beside, cells[len(inputs) :], strict=True):
            if role == "label" and isinstance(cell, float) and abs(cell) >= 2**53:
                raise UserError(f"{where} has a label too large for a float: save the labels as integers")
            others[role].append(tidy(as_text(cell)))
        if labelled and not others["label"][-1]:
            raise UserError(
                f"{where} has no label in the column {columns.label!r}: fill it in, or delete the row"
            )
        values.append(_input_of(cells[: len(inputs)], columns, sheet, where))
        if columns.text is None and len(values[-1]) != len(values[0]):
            raise UserError(f"{where} has {len(values[-1])} numbers, and the first row has {len(values[0])}")
        if check_size is not None:
            check_size(len(values), len(values[-1]), columns.text is not None)
    if not values:
        raise UserError(f"{path} has no rows of data")
    labels = others.get("label", [""] * len(values))
    if columns.text is not None:
        samples = Samples(values, labels, is_text=True, columns=columns)
    else:
        names = [f"row {row}" for row in range(len(values))]
        samples = Samples(names, labels, torch.from_numpy(np.stack(values)), columns=columns)
    if with_notes:
        notes = {role: cells for role, cells in others.items() if role != "label"}
        samples = replace(samples, notes=notes | numbered(len(samples)), id_column=beside.get("id"))
    if labelled and not given.features and not before.features:
        _refuse_copies_of_the_label(samples, path)
    if labelled:
        warn_of_near_twins(path, set(labels))
    return (
        samples if split == "all" or "split" not in others else _part(samples, others["split"], split, path)
    )


def _input_of(cells: Sequence[Any], columns: Columns, sheet: Sheet, where: str) -> Any:
    if columns.text is not None:
        if not (text := tidy(as_text(cells[0]))):
            raise UserError(
                f"{where} has no text in the column {columns.text!r}: fill it in, or delete the row"
            )
        return text
    if columns.embedding is not None:
        cells = cells[0] if isinstance(cells[0], list) else entries_of(as_text(cells[0]))
        if not cells:
            raise UserError(f"{where} has no embedding in the column {columns.embedding!r}")
    elif sheet.decimal_commas:
        cells = [cell.replace(",", ".") for cell in cells]
    numbers = _as_numbers(cells)
    if numbers is None:  # True and False are features too
        cells = [TRUTHS.get(str(cell).lower(), cell) for cell in cells]
        numbers = _as_numbers(cells)
    if numbers is None:
        place = next((place for place, cell in enumerate(cells) if _as_numbers([cell]) is None), 0)
        column, cell = columns.embedding or columns.features[place], as_text(cells[place])[:40]
        remedy = (
            "it was saved shortened, so save it as Parquet"
            if cell == "..."
            else "correct it, or delete the row"
        )
        raise UserError(
            f"{where} has {cell!r} in the column {column!r}, which is no plain, finite number: {remedy}"
        )
    return numbers


def _as_numbers(cells: Sequence[Any]) -> np.ndarray | None:
    try:
        with np.errstate(over="ignore"):
            numbers = np.array(cells, dtype=np.float64).astype(np.float32)
    except (ValueError, TypeError):
        return None
    numbers = numbers[0] if numbers.shape[:-1] == (1,) else numbers  # a batch of one
    return numbers if numbers.ndim == 1 and np.isfinite(numbers).all() else None


def _refuse_copies_of_the_label(samples: Samples, path: Path) -> None:
    """A column that numbers the classes would give perfect scores, and a useless model."""
    assert samples.columns is not None
    if samples.features is None or not samples.columns.features:
        return
    codes, features = samples.codes(), samples.features
    one_of_each = torch.empty(int(codes.max()) + 1, features.shape[1]).index_copy_(0, codes, features)
    if 2 * len(one_of_each) > len(codes) or len(one_of_each) < 2:
        return
    for place in (one_of_each[codes] == features).all(0).nonzero()[:, 0].tolist():
        if len(one_of_each[:, place].unique()) == len(one_of_each):
            raise UserError(
                f"the column {samples.columns.features[place]!r} of {path} only repeats the label: "
                "delete it, or name the features with --feature-columns"
            )


def _part(samples: Samples, parts: list[str], split: str, path: Path) -> Samples:
    keys = [key_of(part) for part in parts]
    if unknown := sorted(set(keys).difference(*PARTS.values())):
        raise UserError(
            f"the split column of {path} has {some_of(list(map(repr, unknown)))}, not train, val or test"
        )
    name = next((name for name in PARTS[split] if name in keys), None)
    if name is None:
        raise UserError(f"{path} has no row whose split is {split}")
    return samples.take(torch.tensor([row for row, key in enumerate(keys) if key == name]))
