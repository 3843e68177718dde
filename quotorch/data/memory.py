"""Samples that are already in memory, as in `qt.train((X, y), ...)`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._errors import UserError
from quotorch.data.arrays import as_features, as_texts
from quotorch.data.columns import Head
from quotorch.data.samples import Columns, Samples, is_image_name, some_of, tidy


def samples_in_memory(pair: tuple[Any, ...]) -> Samples:
    """X is rows of numbers, or a list of texts or of image files. y has a label for each."""
    if len(pair) != 2:
        raise UserError(f"data is a tuple of {len(pair)}: give (X, y), or a path")
    samples = samples_in_order(pair[0], pair[1], labelled=True)
    is_images = samples.kind == "images"
    return Samples.of_images(zip(samples.names, samples.labels, strict=True)) if is_images else samples


def samples_in_order(inputs: Any, y: Any = None, ids: Any = None, *, labelled: bool = False) -> Samples:
    x = _as_array(inputs, "X")
    if x.ndim == 0:
        raise UserError(
            f"X is a {type(inputs).__name__}: give an array, or a list of texts or of image files"
        )
    if x.ndim == 1 and x.dtype.kind in "fiu" and len(x) and y is None and not labelled:
        x = x[None]  # one sample's features
    labels = _as_names(y, len(x), "label", "y") if labelled or y is not None else [""] * len(x)
    samples = _of_inputs(x, labels, _column_names(inputs))
    if ids is not None:
        return replace(samples, notes={"id": _as_names(ids, len(x), "id", "ids")})
    is_images = samples.kind == "images"
    return replace(samples, notes={"id": [tidy(name) for name in samples.names]}) if is_images else samples


def by_column_names(inputs: Any, trained_on: tuple[str, ...]) -> Any:
    """A data frame's features in the order that a run was trained on, found as those of a file are.

    Anything else stays as it is, and so does a frame that has none of the names.
    """
    names = _column_names(inputs)
    if not names or names == trained_on:
        return inputs
    head = Head(Path(), list(names), [])
    places = [head.places(name) for name in trained_on]
    if not any(places):
        return inputs
    unclear = [name for name, found in zip(trained_on, places, strict=True) if len(found) != 1]
    if unclear:
        raise UserError(
            f"the data frame lacks or repeats columns that the run was trained on: {some_of(unclear)}. "
            "To take its columns by position, give an array"
        )
    return np.asarray(inputs)[:, [place for (place,) in places]]


def _column_names(inputs: Any) -> tuple[str, ...]:
    """An Arrow table's `columns` are its data."""
    return tuple(map(str, getattr(inputs, "column_names", getattr(inputs, "columns", ()))))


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


def _of_inputs(x: np.ndarray, labels: list[str], names: tuple[str, ...]) -> Samples:
    if x.ndim == 1 and x.dtype.kind in "OUT" and len(x) and isinstance(x[0], str | os.PathLike):
        return _of_strings(x.tolist(), labels)
    if x.dtype == object:  # a data frame of several types, or a column of arrays
        try:
            x = np.array(x.tolist(), dtype=np.float64)
        except (ValueError, TypeError) as error:
            raise UserError(f"X must be rows of numbers, all of one length: {error}") from error
    samples = Samples([f"row {row}" for row in range(len(x))], labels, as_features(x, "X"))
    return replace(samples, columns=Columns(features=names)) if len(set(names)) == x.shape[1] else samples


def _as_array(values: Any, name: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    # As objects, or every string would take the room of the longest.
    strings = isinstance(values, list | tuple) and any(isinstance(one, str) for one in values)
    try:
        return np.asarray(values, dtype=object if strings else None)
    except ValueError as error:
        raise UserError(f"the rows of {name} differ in length") from error


def _of_strings(items: list[Any], labels: list[str]) -> Samples:
    for row, item in enumerate(items):
        if not isinstance(item, str | os.PathLike) or not str(item).strip():
            raise UserError(f"item {row} of X is {item!r}: give a text or an image file")
    texts = [os.fspath(item) for item in items]
    if not all(map(is_image_name, texts)):
        return Samples([tidy(text.strip()) for text in texts], labels, is_text=True)
    for missing in (path for path in texts if not os.path.isfile(path)):
        raise UserError(f"the image {missing} does not exist")
    return Samples(texts, labels)
