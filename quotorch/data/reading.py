"""Reads the samples of whatever a user points at. Folders of images are read here, and the rest nearby."""

import os
import posixpath
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from quotorch._errors import UserError
from quotorch.data.arrays import as_features, load_npy, read_arrays, read_ids
from quotorch.data.label_files import read_labels, read_notes
from quotorch.data.notes import relative_id
from quotorch.data.published import check_folder_labels, read_published
from quotorch.data.records import read_records
from quotorch.data.samples import GUESSED, PARTS, Columns, Samples, is_image_name, some_of, tidy
from quotorch.data.sheets import PARQUET_SUFFIXES
from quotorch.data.table import lists_images, read_table

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET_SUFFIXES)


def read_samples(
    path: Path,
    *,
    split: str = "all",
    labelled: bool = True,
    columns: Columns = GUESSED,
    trained_on: Columns | None = None,
    labels: Path | None = None,
    with_notes: bool = False,
) -> Samples:
    """Read any data that the commands take.

    If the data is divided into parts, `split` picks "train", "test" or "all". `columns` are those of a
    table that the user has named, and `trained_on` those that a run was trained on. `labels` is the file
    that goes with an .npy. `with_notes` also reads ids and the like, which training has no use for.
    """
    path = path.expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist")
    suffix, before = "" if path.is_dir() else path.suffix.lower(), trained_on or GUESSED
    if labels is not None and suffix != ".npy":
        raise UserError(f"--labels goes with an .npy of features, and {path} is none: drop it")
    if suffix in TABLE_SUFFIXES:
        if columns.path or (not (columns.names_inputs() or before.names_inputs()) and lists_images(path)):
            return read_table(path, split, labelled, columns, before, with_notes=with_notes)
        return read_records(path, split, labelled, columns, before, with_notes=with_notes)
    if (replace(columns, label=None, id=None) if labels else columns).names():
        raise UserError(f"{path} is no table, so it has no columns to name: drop the option")
    if path.is_dir():
        return read_published(path, split) or read_folder(path, split, labelled)
    if suffix == ".npz":
        samples = read_arrays(path, labelled)
        return replace(samples, notes=read_ids(path, len(samples))) if with_notes else samples
    if suffix == ".npy":
        labels = labels and labels.expanduser()
        samples = read_npy(path, labels, labelled, columns.label)
        notes = read_notes(labels, len(samples), columns) if labels and with_notes else {}
        return replace(samples, notes=notes)
    if is_image_name(path.name) and not labelled:
        return Samples([str(path)], [""], notes={"id": [tidy(path.name)]})
    raise UserError(f"cannot read {path}: give a folder of class folders, or a .csv, .parquet, .npz or .npy")


def read_npy(path: Path, labels: Path | None, labelled: bool, column: str | None) -> Samples:
    if labels is None and labelled:
        raise UserError(f"{path} has no labels: give --labels a file with one for each row")
    features = load_npy(path)
    rows = as_features(features[None] if features.ndim == 1 and not labelled else features, path)
    names = [f"row {row}" for row in range(len(rows))]
    return Samples(
        names, [""] * len(rows) if labels is None else read_labels(labels, len(rows), column), rows
    )


def is_divided(folder: Path) -> bool:
    return _parts_of(folder, "all") != [folder]


def is_of_images(folder: Path) -> bool:
    """Whether it is one class of images, or class folders, and not a general folder with some pictures."""
    inner = [path for path in _entries(folder) if path.is_dir()] or [folder]
    return all(any(is_image_name(path.name) for path in _entries(one)) for one in inner)


def unwrapped(folder: Path) -> Path:
    """Step into the folder for as long as it holds one folder and nothing else."""
    while len(inner := _entries(folder)) == 1 and inner[0].is_dir():
        (folder,) = inner
    return folder


def read_folder(folder: Path, split: str, labelled: bool) -> Samples:
    images, others, top = [], [], folder
    roots = _parts_of(folder, split)
    for root in roots:
        for path in _files(root, ()):
            if is_image_name(path.name):
                images.append((path, "/".join(path.relative_to(root).parts[:-1])))
            else:
                others.append(path)
    labels = {label for _, label in images}
    outermost = posixpath.commonpath(list(labels)) if len(labels) > 1 else ""  # unzipping leaves a wrapper
    loose = [path for path, label in images if labelled and label == outermost]
    folder = roots[0] if len(roots) == 1 else folder
    if not images:
        found = f" It holds {some_of(others)}." if others else ""
        raise UserError(f"{folder} holds no JPEG, PNG, WebP, TIFF, BMP or GIF images.{found}")
    if labelled:
        check_folder_labels(top, labels)
    if len(loose) == len(images):
        raise UserError(f"the images in {folder} have no classes: put each class in a folder, or give a .csv")
    if others:
        warnings.warn(f"skipped, as no image format that is read: {some_of(others)}", stacklevel=1)
    mixed = next(
        (
            label
            for _, label in images
            if {"test", "val", "query", "gallery"} & set(label.lower().split("/")[:-1])
        ),
        None,
    )
    if mixed and labelled:
        warnings.warn(
            f"{mixed!r} counts as a class of its own: name the folder of one part instead", stacklevel=1
        )
    if loose:
        warnings.warn(f"skipped, as in no class folder: {some_of(loose)}", stacklevel=1)
    kept = [pair for pair in images if pair[1] != outermost or not labelled]
    notes = {"id": [relative_id(path, top) for path, _ in kept]}
    if len(roots) > 1:
        notes["split"] = [path.parts[len(roots[0].parts) - 1] for path, _ in kept]
    return Samples.of_images(kept, notes)


def _parts_of(folder: Path, split: str) -> list[Path]:
    """Folders named train and test that hold class folders divide the data, and are no part of a label."""
    inner = {path.name.lower(): path for path in _entries(folder) if path.is_dir()}
    if len(inner) == 1 and not set(inner) & set(PARTS["train"]):  # a wrapper, as unzipping leaves
        (only,) = inner.values()
        within = [only] if only.is_symlink() else _parts_of(only, split)
        return [folder] if within == [only] else within
    found = {part: [inner[name] for name in names if name in inner] for part, names in PARTS.items()}
    parts = found["train"] + found["test"]
    if not (found["train"] and all(any(map(Path.is_dir, _entries(part))) for part in found["train"])):
        return [folder]
    if not found["test"] and len(inner) > len(parts):
        return [folder]  # "train" is one class among others
    if split == "all":
        return parts
    if not found[split]:
        raise UserError(f"{folder} has a train folder and no test folder: name the folder to score")
    return found[split][:1]


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in _CLUTTER
    )


def _files(folder: Path, above: tuple[str, ...]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real not in above:  # a link may lead back up
        for path in _entries(folder):
            if path.is_dir():
                yield from _files(path, (*above, real))
            else:
                yield path
