"""Samples that are already in memory, as in `qt.train((X, y), ...)`."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._errors import UserError
from quotorch.data.arrays import as_features, as_texts
from quotorch.data.samples import Columns, Samples, is_image_name, tidy


def samples_in_memory(pair: tuple[Any, ...]) -> Samples:
    """X is rows of numbers, or a list of texts or of image files. y has a label for each."""
    if len(pair) != 2:
        raise UserError(f"data is a tuple of {len(pair)}: give (X, y), or a path")
    x, y = _as_array(pair[0], "X"), _as_array(pair[1], "y")
    if x.ndim == 0:
        raise UserError(
            f"X is a {type(pair[0]).__name__}: give an array, or a list of texts or of image files"
        )
    if y.dtype == object and y.ndim:
        for row, label in enumerate(y.flat):
            if not isinstance(label, str | bytes | int | float | np.generic) or label != label:
                raise UserError(f"label {row} of y is {label!r}: give an integer or a string")
    labels = as_texts(y, len(x), "labels in y")
    if x.ndim == 1 and x.dtype.kind in "OUT" and len(x) and isinstance(x[0], str | os.PathLike):
        return _of_strings(x.tolist(), labels)
    if x.dtype == object:  # a data frame of several types, or a column of arrays
        try:
            x = np.array(x.tolist(), dtype=np.float64)
        except (ValueError, TypeError) as error:
            raise UserError(f"X must be rows of numbers, all of one length: {error}") from error
    samples = Samples([f"row {row}" for row in range(len(x))], labels, as_features(x, "X"))
    names = tuple(map(str, getattr(pair[0], "columns", ())))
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
    return Samples.of_images(zip(texts, labels, strict=True))
