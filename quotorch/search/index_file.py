"""The .npz that `embed` writes. It is also plain data, with the arrays that `train` reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quotorch._errors import UserError
from quotorch.data.arrays import as_features, open_npz
from quotorch.runs import storage
from quotorch.runs.formats import FORMAT_VERSION, Versioned
from quotorch.search.items import Items

_MAKER = "quotorch_model"
_FIRST_ARRAYS = {"embeddings", "paths", "labels"}  # all that the first release wrote
_SHOWN_LETTERS = 100  # an array of strings gives each the room of the longest


class Maker(Versioned):
    """How an index was made: by which model, and with which ids."""

    name: str
    fingerprint: str
    center: list[float]  # the mean of the features that it was trained on
    numbered: bool = False  # these two are as in `Items`
    id_column: str | None = None


@dataclass(frozen=True)
class IndexFile:
    items: Items
    maker: Maker | None  # None in a file of the first release


def write_index(path: Path, items: Items, maker: Maker, *, is_text: bool) -> None:
    maker = maker.model_copy(update={"numbered": items.numbered, "id_column": items.id_column})
    arrays: dict[str, Any] = {
        "embeddings": items.vectors.numpy(),
        "ids": items.ids.astype(str),
        "labels": items.labels.astype(str),
        _MAKER: np.array(json.dumps(maker.model_dump())),
    }
    if is_text and any(len(text) > _SHOWN_LETTERS for text in items.names):
        arrays["paths"] = items.names.astype(f"U{_SHOWN_LETTERS}")
        arrays["texts"] = np.frombuffer(json.dumps(items.names.tolist()).encode(), np.uint8)
    else:
        arrays["paths"] = items.names.astype(str)
    with storage.replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def is_index(path: Path) -> bool:
    if path.suffix.lower() != ".npz" or not path.is_file():
        return False
    with open_npz(path) as archive:
        keys = set(archive.files)
        return _MAKER in keys or (keys == _FIRST_ARRAYS and archive["labels"].dtype.kind == "U")


def read_index(path: Path) -> IndexFile:
    with open_npz(path) as archive:
        maker = None
        if _MAKER in archive.files:
            maker = storage.parsed(str(archive[_MAKER]), Maker, path)
            if maker.format_version > FORMAT_VERSION:
                raise UserError(f"{path} is an index from a newer quotorch: upgrade to read it")
        for missing in (_FIRST_ARRAYS | ({"ids"} if maker else set())).difference(archive.files):
            raise UserError(f"{path} is damaged: it lacks the array {missing!r}")
        vectors, labels = archive["embeddings"], archive["labels"]
        names = archive["paths"]
        ids = archive["ids"] if maker else names
        if "texts" in archive.files:
            names = np.array(json.loads(archive["texts"].tobytes()), dtype=object)
    if vectors.ndim != 2 or any(column.shape != (len(vectors),) for column in (ids, labels, names)):
        raise UserError(f"{path} is damaged: its arrays differ in length")
    rows = as_features(vectors, path) if len(vectors) else torch.empty(vectors.shape)
    ids, labels = (column.astype(str, copy=False) for column in (ids, labels))
    return IndexFile(
        Items(rows, ids, labels, names, *((maker.numbered, maker.id_column) if maker else ())), maker
    )
