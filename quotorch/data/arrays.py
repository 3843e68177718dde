"""NumPy's files: an .npz of features and labels, or an .npy of either."""

import contextlib
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quotorch._errors import UserError
from quotorch.data.samples import Samples, tidy

_FEATURES = ("features", "embeddings", "x", "data", "arr_0")
_LABELS = ("labels", "y", "targets", "target", "arr_1")


class _DamageError(UserError):
    """The file itself is spoilt, so none of it can be trusted."""


def read_arrays(path: Path, labelled: bool) -> Samples:
    features, labels, names, groups = _load(path, _FEATURES, _LABELS, ("paths",), ("groups",))
    if features is None or (labels is None and labelled):
        raise UserError(f"{path} lacks an array: save it as np.savez(file, features=..., labels=...)")
    rows = as_features(features, path)
    count = len(rows)
    return Samples(
        [f"row {row}" for row in range(count)]
        if names is None
        else as_texts(names, count, f"paths in {path}"),
        [""] * count if labels is None else as_texts(labels, count, f"labels in {path}"),
        rows,
        None if groups is None else as_texts(groups, count, f"groups in {path}"),
    )


def read_ids(path: Path, count: int) -> dict[str, list[str]]:
    """The array `ids` as a note, if the file has one that can be read."""
    try:
        (ids,) = _load(path, ("ids", "id"))
        return {} if ids is None else {"id": as_texts(ids, count, f"ids in {path}")}
    except _DamageError:
        raise
    except UserError as error:
        warnings.warn(f"the rows are numbered, as their ids can't be read: {error}", stacklevel=1)
        return {}


def as_features(features: np.ndarray, source: object) -> torch.Tensor:
    """Rows of finite float32 numbers. `source` names them in an error."""
    if features.ndim != 2 or features.size == 0 or features.dtype.kind not in "fiub":
        raise UserError(
            f"the features in {source} are {features.dtype} of shape {features.shape}: give rows of numbers"
        )
    with np.errstate(over="ignore"):
        features = np.require(features, np.float32, ["C", "W"])
    broken = np.flatnonzero(~np.isfinite(features).all(1))
    if len(broken):
        raise UserError(
            f"{len(broken)} rows of {source} hold NaN or infinity, first row {broken[0]}: remove them"
        )
    return torch.from_numpy(features)


def load_npy(path: Path) -> np.ndarray:
    with naming_damage(path), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, FileNotFoundError, PermissionError):
        raise
    except MemoryError as error:
        raise _DamageError(f"{path} is damaged, or too large for the memory: {error}") from error
    except Exception as error:  # zipfile, its decompressors and NumPy's parser of headers raise many kinds
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path} holds pickled objects, which are never loaded: save them with .astype(str)"
            ) from error
        raise _DamageError(f"{path} is damaged: {error}") from error


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Any]:
    with naming_damage(path):
        if not zipfile.is_zipfile(path):
            raise UserError(f"{path} is no .npz archive, or is cut short: save it with np.savez")
        with np.load(path, allow_pickle=False) as archive:
            for member in archive.zip.infolist():  # or an array whose name is damaged would just be missed
                archive.zip.open(member).close()
                if member.comment:  # a wrong length here swallows the entries that follow
                    raise zipfile.BadZipFile("its list of arrays is malformed")
            yield archive


def _load(path: Path, *aliases: tuple[str, ...]) -> list[np.ndarray | None]:
    with open_npz(path) as archive:
        keys = {key.lower(): key for key in archive.files}
        return [next((np.asarray(archive[keys[n]]) for n in names if n in keys), None) for names in aliases]


def as_texts(values: np.ndarray, count: int, what: str) -> list[str]:
    if values.shape not in ((count,), (count, 1)):
        raise UserError(f"the {what} have shape {values.shape}: give one for each of the {count} rows")
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == values.round())).all():
            raise UserError(f"the {what} hold fractions or NaN: give whole numbers or strings")
        if values.size and np.abs(values).max() > 2.0 ** min(np.finfo(values.dtype).nmant + 1, 53) - 1:
            raise UserError(
                f"the {what} are too large for {values.dtype} to tell apart: give integers or strings"
            )
        values = values.astype(np.int64)
    items = values.ravel().tolist()
    return [
        tidy(item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item))
        for item in items
    ]
