"""NumPy's files: an .npz of features and labels, or an .npy of either."""

import contextlib
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quotorch._util.arrays import as_tensor
from quotorch._util.errors import UserError
from quotorch.data.samples import Samples, tidy

_FEATURES = ("features", "embeddings", "x", "data", "arr_0")
_LABELS = ("labels", "y", "targets", "target", "arr_1")


def read_arrays(
    path: Path,
    labelled: bool,
    *,
    with_ids: bool = False,
    group: str | None = None,
    usual_group: str | None = None,
) -> Samples:
    """`group` names an array of groups that the file must have, and `usual_group` one that it may have."""
    features, labels, names, groups, ids, named_groups = _load(
        path,
        _FEATURES,
        _LABELS,
        ("paths",),
        ("groups",),
        ("ids", "id") if with_ids else (),
        ((group or usual_group or "").lower(),),
    )
    if group is not None and named_groups is None:
        raise UserError(f"{path} has no array {group!r} for --group-column")
    if features is None or (labels is None and labelled):
        raise UserError(f"{path} lacks an array: save it as np.savez(file, features=..., labels=...)")
    rows = as_features(features, path)

    def texts(values: np.ndarray | None, what: str) -> list[str] | None:
        return None if values is None else as_texts(values, len(rows), f"{what} in {path}")

    notes = {"id": texts(ids, "ids"), "group": texts(named_groups, "groups")}
    return Samples(
        texts(names, "paths") or [f"row {row}" for row in range(len(rows))],
        texts(labels, "labels") or [""] * len(rows),
        rows,
        texts(groups, "groups"),
        notes={role: column for role, column in notes.items() if column},
    )


def as_features(features: np.ndarray, source: object, names: Sequence[str] = ()) -> torch.Tensor:
    """Rows of finite float32 numbers. `source` names them in an error."""
    if features.ndim != 2 or features.size == 0 or features.dtype.kind not in "fiub":
        raise UserError(
            f"the features in {source} are {features.dtype} of shape {features.shape}: give rows of numbers"
        )
    with np.errstate(over="ignore"):
        features = features.astype(np.float32, copy=False)
    broken = np.flatnonzero(~np.isfinite(features).all(1))
    if len(broken):
        column = int(np.isfinite(features[broken[0]]).argmin())
        raise UserError(
            f"{len(broken)} rows of {source} hold NaN or infinity, first row {broken[0]}, in column "
            f"{repr(names[column]) if names else column}: fill in those cells, or remove the rows"
        )
    return as_tensor(features)


def load_npy(path: Path) -> np.ndarray:
    with naming_damage(path), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def naming_damage(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (UserError, FileNotFoundError, PermissionError):
        raise
    except MemoryError as error:
        raise UserError(f"{path} is damaged, or too large for the memory: {error}") from error
    except Exception as error:  # zipfile, its decompressors and NumPy's parser of headers raise many kinds
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path} holds pickled objects, which are never loaded: save labels and ids with "
                ".astype(str), and features with np.stack"
            ) from error
        raise UserError(f"{path} is damaged: {error}") from error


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

        def first(names: tuple[str, ...]) -> np.ndarray | None:
            key = next((keys[name] for name in names if name in keys), None)
            with naming_damage(f"the array {key!r} of {path}"):
                return None if key is None else np.asarray(archive[key])

        return list(map(first, aliases))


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
