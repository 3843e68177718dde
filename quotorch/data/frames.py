"""A data frame, whose columns are found by their names as those of a file are."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quotorch._util.errors import UserError
from quotorch.data.cells import HEAD_ROWS
from quotorch.data.columns import ID_HEADERS, Head, choose_columns, note_columns
from quotorch.data.samples import GUESSED, Columns
from quotorch.data.sheets import as_text


def column_names(inputs: Any) -> tuple[str, ...]:
    """Empty for anything but a data frame. An Arrow table's `columns` are its data."""
    return tuple(map(str, getattr(inputs, "column_names", getattr(inputs, "columns", ()))))


class Frame:
    """pandas', polars' or Arrow's."""

    def __init__(self, frame: Any, given: Columns = GUESSED, before: Columns = GUESSED) -> None:
        """The inputs are the columns that are named, in `given` or by the run, or else all the others."""
        self._frame, self._names = frame, list(column_names(frame))
        head = Head(Path("the data frame"), self._names, [[] for _ in self._names])
        if not given.inputs() and not any(map(head.places, before.inputs())):
            usual_label = "label" if head.places("label") else None
            usual_ids = next((name for name in (before.id, *ID_HEADERS) if name and head.places(name)), None)
            label, ids, group = (
                name and self._names[head.find(name, option)]
                for name, option in (
                    (given.label or usual_label, "label_column"),
                    (given.id or usual_ids, "id_column"),
                    (given.group, "group_column"),
                )
            )
            self.columns = Columns(label=label, id=ids, group=group)
            self._inputs = [at for at, name in enumerate(self._names) if name not in (label, ids, group)]
            return
        for place, name in enumerate(self._names):
            is_feature = name in before.features and not given.inputs()
            head.cells[place] += [] if is_feature else map(as_text, self._column(place)[:HEAD_ROWS].tolist())
        usual_group = before.group if before.group and head.places(before.group) else None
        chosen = choose_columns(
            head, replace(given, group=given.group or usual_group), before, labelled=False
        )
        at = note_columns(head, chosen, given.id, before.id).get("id")
        self.columns = replace(chosen, id=None if at is None else self._names[at])
        self._inputs = [head.find(name, "the run") for name in chosen.inputs()]

    def input_names(self) -> tuple[str, ...]:
        return tuple(self._names[place] for place in self._inputs)

    def inputs(self) -> np.ndarray:
        """Rows of numbers, or a column of texts, of image files or of arrays."""
        if not self._inputs:
            raise UserError("the data frame has no column beside its labels and ids")
        columns = [self._column(place) for place in self._inputs]
        if len(columns) == 1 and columns[0].dtype.kind not in "fiub":
            return columns[0]
        for at, column in enumerate(columns):
            try:
                columns[at] = column if column.dtype.kind in "fiub" else column.astype(np.float64)
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"the features must be rows of numbers, and the column {self._names[self._inputs[at]]!r} "
                    f"of the data frame has others ({error}): encode it as numbers, or leave it out"
                ) from error
        return np.stack(columns, 1)

    def texts(self, name: str | None) -> list[str] | None:
        """A column of labels or of ids, with an empty text for a missing one."""
        if name is None:
            return None
        return [
            "" if str(cell) in ("<NA>", "NaT") else as_text(cell)
            for cell in self._column(self._names.index(name)).tolist()
        ]

    def _column(self, place: int) -> np.ndarray:
        frame = self._frame
        return np.asarray(frame.iloc[:, place] if hasattr(frame, "iloc") else frame[self._names[place]])
