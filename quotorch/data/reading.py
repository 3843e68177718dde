"""Reads the samples of whatever a user points at."""

from dataclasses import replace
from pathlib import Path

from quotorch._util.errors import UserError
from quotorch.data.arrays import as_features, load_npy, read_arrays
from quotorch.data.folders import read_folder
from quotorch.data.label_files import read_label_file
from quotorch.data.notes import only_part
from quotorch.data.published import read_published
from quotorch.data.samples import GUESSED, Columns, Samples, is_image_name, tidy
from quotorch.data.sheets import PARQUET_SUFFIXES
from quotorch.data.table import read_table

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
    exact_labels: bool = False,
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
        return read_table(
            path, split, labelled, columns, before, with_notes=with_notes, exact_labels=exact_labels
        )
    unusable = replace(columns, group=None) if suffix == ".npz" else columns  # an array may hold the groups
    if unusable.inputs() if labels else unusable.names():
        raise UserError(f"{path} is no table, so it has no columns to name: drop the option")
    if path.is_dir():
        samples = read_published(path, split) or read_folder(path, split, labelled, exact_labels=exact_labels)
    elif suffix == ".npz":
        samples = read_arrays(
            path, labelled, with_ids=with_notes, group=columns.group, usual_group=before.group
        )
    elif suffix == ".npy":
        samples = read_npy(path, labels and labels.expanduser(), split, labelled, columns, before.id)
    elif is_image_name(path.name) and not labelled:
        samples = Samples([str(path)], [""], notes={"id": [tidy(path.name)]})
    else:
        raise UserError(
            f"cannot read {path}: give a folder of class folders, a .csv, .parquet, .npz or .npy or, as a "
            "query, a JPEG or PNG"
        )
    samples = samples if with_notes else samples.for_training()
    return samples.checked(labels or path, labelled=labelled, exact_labels=exact_labels)


def read_npy(
    path: Path,
    labels: Path | None,
    split: str,
    labelled: bool,
    columns: Columns,
    usual_ids: str | None = None,
) -> Samples:
    if labels is None and labelled:
        raise UserError(f"{path} has no labels: give --labels a file with one for each row")
    features = load_npy(path)
    rows = as_features(features[None] if features.ndim == 1 and not labelled else features, path)
    samples = Samples([f"row {row}" for row in range(len(rows))], [""] * len(rows), rows)
    if labels is None:
        return samples
    return only_part(read_label_file(labels, samples, columns, usual_ids), split, labels)
