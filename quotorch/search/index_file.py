"""The .npz that `embed` writes. It is also plain data, with the arrays that `train` reads."""

import contextlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from quotorch._util.errors import UserError
from quotorch._util.files import replacing
from quotorch._util.old_formats import is_index_without_provenance
from quotorch.data.arrays import as_features, open_npz
from quotorch.data.labels import without_decimals
from quotorch.data.samples import is_image_name
from quotorch.evaluation._nearest import SAME
from quotorch.runs import storage
from quotorch.runs.formats import FORMAT_VERSION, Precision, Versioned
from quotorch.search.items import Items

_PROVENANCE = "quotorch_model"
_SHOWN_LETTERS = 100  # an array of strings gives each the room of the longest
OVERWRITE = "--overwrite (in Python, overwrite=True)"

Checksums = list[int]  # of a file's arrays, which tell whether it has changed


class Provenance(Versioned):
    """How an index was made: by which model, and with which ids."""

    name: str
    fingerprint: str | None  # None if the model of some items is unknown
    center: list[float]  # the mean of the features that the model was trained on
    numbered: bool = False  # these two are as in `Items`
    id_column: str | None = None
    exact_labels: bool = False
    precision: Precision | None = None  # that the backbone computed in


_UNKNOWN = Provenance(name="", fingerprint=None, center=[])


@dataclass(frozen=True)
class IndexFile:
    items: Items
    provenance: Provenance
    checksums: Checksums


def locked(path: Path) -> filelock.BaseFileLock:
    """Writers of one index take turns."""
    path = path.resolve()
    return filelock.FileLock(path.with_name(f".{path.name}.lock"))


def write_index(path: Path, items: Items, provenance: Provenance, *, is_text: bool) -> None:
    record = provenance.model_dump() | {"numbered": items.numbered, "id_column": items.id_column}
    if not items.model_is_known:
        record |= _UNKNOWN.model_dump(include={"name", "fingerprint", "center"})
    arrays: dict[str, Any] = {
        "embeddings": items.vectors.numpy(),
        "ids": items.ids.astype(str),
        "labels": items.labels.astype(str),
        _PROVENANCE: np.array(json.dumps(record)),
    }
    if is_text and any(len(text) > _SHOWN_LETTERS for text in items.names):
        arrays["paths"] = items.names.astype(f"U{_SHOWN_LETTERS}")
        arrays["texts"] = np.frombuffer(json.dumps(items.names.tolist()).encode(), np.uint8)
    else:
        arrays["paths"] = items.names.astype(str)
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def is_index(path: Path) -> bool:
    if path.suffix.lower() != ".npz" or not path.is_file():
        return False
    with open_npz(path) as archive:
        return _PROVENANCE in archive.files or is_index_without_provenance(archive)


def read_index(path: Path) -> IndexFile:
    with open_npz(path) as archive:
        made, ids_array = _UNKNOWN, "paths"
        if _PROVENANCE in archive.files:
            made, ids_array = storage.parsed(str(archive[_PROVENANCE]), Provenance, path), "ids"
        if made.format_version > FORMAT_VERSION:
            raise UserError(f"{path} is an index from a newer quotorch: upgrade to read it")
        for missing in {"embeddings", "paths", "labels", ids_array}.difference(archive.files):
            raise UserError(f"{path} is damaged: it lacks the array {missing!r}")
        vectors, ids, labels, names = (archive[key] for key in ("embeddings", ids_array, "labels", "paths"))
        if "texts" in archive.files:
            names = np.array(json.loads(archive["texts"].tobytes()), dtype=object)
        checksums = _checksums(archive)
    if vectors.ndim != 2 or any(column.shape != (len(vectors),) for column in (ids, labels, names)):
        raise UserError(f"{path} is damaged: its arrays differ in length")
    rows = as_features(vectors, path) if len(vectors) else torch.empty(vectors.shape)
    ids, labels = (column.astype(str, copy=False) for column in (ids, labels))
    for column in [ids] if made.exact_labels else [ids, labels]:
        whole = np.char.endswith(column, ".0")
        column[whole] = list(map(without_decimals, column[whole]))
    items = Items(rows, ids, labels, names, made.numbered, made.id_column, made.fingerprint is not None)
    return IndexFile(items, made, checksums)


def checksums_of(path: Path) -> Checksums:
    with open_npz(path) as archive:
        return _checksums(archive)


def _checksums(archive: Any) -> Checksums:
    return [member.CRC for member in archive.zip.infolist()]


def check_is_vacant_or_index(path: Path) -> bool:
    """Whether there is an index at the path. Any other file is refused, unless it is empty."""
    if not path.exists() or not path.stat().st_size:
        return False
    with contextlib.suppress(UserError), open_npz(path) as archive:
        if _PROVENANCE in archive.files:
            return True
    raise UserError(f"{path} exists, and may be a file of your own: give another name, or {OVERWRITE}")


def check_nothing_is_lost(path: Path, new: Items, *, is_text: bool) -> None:
    """Refuse to replace a file, unless it is an index whose items are all among the new ones."""
    if not check_is_vacant_or_index(path):
        return
    old = read_index(path).items
    if not old.numbered:
        same_kind = not new.numbered and len({old.id_column, new.id_column} - {None}) < 2
        lost = (Counter(old.ids.tolist()) - Counter(new.ids.tolist())).total() if same_kind else len(old)
        lost += _count_other_images(old, new) if old.id_column is None and not is_text else 0
    elif is_text:  # row numbers are no ids, so such items are known only by their content
        lost = (Counter(old.names.tolist()) - Counter(new.names.tolist())).total()
    elif old.vectors.shape == new.vectors[: len(old)].shape:
        lost = int(((old.vectors - new.vectors[: len(old)]).norm(dim=1) >= SAME).sum())
    else:
        lost = len(old)
    if lost:
        raise UserError(
            f"{path} is an index that would lose up to {lost:,} of its {len(old):,} items"
            + ", as row numbers are no ids" * (old.numbered or new.numbered)
            + f": add to it with --update, or replace it with {OVERWRITE}"
        )


def _count_other_images(old: Items, new: Items) -> int:
    """A path within a folder is an id that an image of another folder may have too."""
    rows, count = {its_id: row for row, its_id in enumerate(new.ids)}, 0
    for its_id, name, vector in zip(old.ids, old.names, old.vectors, strict=True):
        row = rows.get(its_id)
        if (
            row is not None
            and is_image_name(its_id)
            and Path(name).resolve() != Path(new.names[row]).resolve()
        ):
            count += vector.shape != new.vectors[row].shape or bool(vector.dist(new.vectors[row]) >= SAME)
    return count


def check_has_only_our_arrays(path: Path) -> None:
    if is_index(path):
        with open_npz(path) as archive:
            own = sorted({*archive.files} - {"embeddings", "ids", "labels", "paths", "texts", _PROVENANCE})
        if own:
            raise UserError(f"{path} would lose your array {own[0]!r}: keep that in a file of its own")
