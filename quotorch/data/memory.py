"""Samples that are already in memory, as in `qt.train((X, y), ...)`."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._util.arrays import stacked
from quotorch._util.errors import UserError
from quotorch.data.arrays import as_features, as_texts
from quotorch.data.frames import Frame, column_names
from quotorch.data.samples import GUESSED, Columns, Samples, is_image_name, tidy


def samples_in_memory(
    pair: tuple[Any, ...], *, group: str | None = None, is_text: bool = False, exact_labels: bool = False
) -> Samples:
    """X is rows of numbers, or a list of texts or of image files. y has a label for each."""
    if len(pair) != 2:
        raise UserError(f"data is a tuple of {len(pair)}: give (X, y), or a path")
    if group is not None and not column_names(pair[0]):
        raise UserError("group_column names a column of X: give a data frame that has it")
    samples = samples_in_order(
        *pair, labelled=True, is_text=is_text, given=Columns(group=group), exact_labels=exact_labels
    ).for_training()
    if samples.kind == "images":
        return Samples.of_images(zip(samples.names, samples.labels, strict=True), samples.notes)
    return samples


def samples_in_order(
    inputs: Any,
    y: Any = None,
    ids: Any = None,
    *,
    labelled: bool = False,
    is_text: bool = False,
    given: Columns = GUESSED,
    before: Columns = GUESSED,
    exact_labels: bool = False,
) -> Samples:
    """With `is_text`, no string is taken for a file. `given` and `before` name a data frame's columns."""
    names, id_column, groups = column_names(inputs), None, None
    if names:
        frame = Frame(inputs, given, before)
        inputs, names = frame.inputs(), frame.input_names()
        groups = frame.texts(frame.columns.group) if labelled else None
        y = frame.texts(frame.columns.label) if y is None else y
        if ids is None:
            ids, id_column = frame.texts(frame.columns.id), frame.columns.id
    x = _as_array(inputs, "X")
    if x.ndim == 0:
        raise UserError(
            f"X is a {type(inputs).__name__}: give an array, or a list of texts or of image files"
        )
    if labelled and y is None:
        raise UserError("give a path, or the samples and their labels as (X, y) or (X, y, ids)")
    if x.ndim == 1 and x.dtype.kind in "fiu" and len(x) and y is None:
        x = x[None]  # one sample's features
    labels = [""] * len(x) if y is None else _as_names(y, len(x), "label", "y")
    samples = _of_inputs(x, labels, names, is_text)
    if ids is not None:
        samples = replace(samples, notes={"id": _as_names(ids, len(x), "id", "ids")}, id_column=id_column)
    elif samples.kind == "images":
        samples = replace(samples, notes={"id": [tidy(name) for name in samples.names]})
    if groups is not None:
        samples = replace(samples, notes={**samples.notes, "group": groups})
    return samples.checked("the data", labelled=labelled, exact_labels=exact_labels)


def _as_names(values: Any, count: int, what: str, name: str) -> list[str]:
    array = _as_array(values, name)
    if array.dtype == object and array.ndim:
        for row, value in enumerate(array.flat):
            if not isinstance(value, str | bytes | int | float | np.generic) or value != value:
                raise UserError(f"{what} {row} of {name} is {value!r}: give an integer or a string")
        array = array.copy()
        for kind in {type(value) for value in array.flat if isinstance(value, float | np.floating)}:
            # Whole floats are named, or refused, as an array of their type would be.
            rows = [row for row, one in enumerate(array.flat) if type(one) is kind and one.is_integer()]
            array.flat[rows] = as_texts(array.flat[rows].astype(kind), len(rows), f"{what}s in {name}")
    return as_texts(array, count, f"{what}s in {name}")


def _of_inputs(x: np.ndarray, labels: list[str], names: tuple[str, ...], is_text: bool) -> Samples:
    if x.ndim == 1 and x.dtype.kind in "OUT" and len(x) and (is_text or isinstance(x[0], str | os.PathLike)):
        return _of_strings(x.tolist(), labels, is_text)
    if x.dtype == object:
        try:
            x = np.array(x.tolist(), dtype=np.float64)
        except (ValueError, TypeError) as error:
            raise UserError(f"X must be rows of numbers, all of one length: {error}") from error
    names = names if (len(set(names)),) == x.shape[1:] else ()
    samples = Samples([f"row {row}" for row in range(len(x))], labels, as_features(x, "X", names))
    return replace(samples, columns=Columns(features=names)) if names else samples


def _as_array(values: Any, name: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    # As objects, or every string would take the room of the longest.
    strings = isinstance(values, list | tuple) and any(isinstance(one, str) for one in values)
    try:
        return np.asarray(stacked(values), dtype=object if strings else None)
    except ValueError as error:
        raise UserError(f"the rows of {name} differ in length") from error


def _of_strings(items: list[Any], labels: list[str], is_text: bool) -> Samples:
    for row, item in enumerate(items):
        if not isinstance(item, str if is_text else (str, os.PathLike)) or not str(item).strip():
            raise UserError(f"item {row} of X is {item!r}: give a text" + " or an image file" * (not is_text))
    texts = [os.fspath(item) for item in items]
    if is_text or not all(map(is_image_name, texts)):
        return Samples([tidy(text.strip()) for text in texts], labels, is_text=True)
    for missing in (path for path in texts if not os.path.isfile(path)):
        raise UserError(f"the image {missing} does not exist")
    return Samples(texts, labels)
