"""Uploaded tables and .npy files, read within the server's limits."""

import itertools
from pathlib import Path
from typing import Any

from quotorch._util.errors import UserError
from quotorch.data import Samples
from quotorch.data.cells import key_of
from quotorch.data.columns import LABEL_HEADERS
from quotorch.data.reading import read_npy
from quotorch.data.samples import GUESSED, Columns
from quotorch.data.sheets import PARQUET_SUFFIXES
from quotorch.data.table import read_table
from quotorch.service.declared_sizes import parquet_size
from quotorch.service.limits import MEGABYTE, Limits, at_most

TABLE_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES)
_LONGEST_LINE = MEGABYTE


def read_loose_files(files: list[Path], columns: Columns, limits: Limits) -> Samples | None:
    """The samples of one table, or of an .npy with a file of labels. None if the files are neither."""
    arrays = [path for path in files if path.suffix.lower() == ".npy"]
    if len(files) == 1 and files[0].suffix.lower() in TABLE_SUFFIXES:
        return _read_table(files[0], columns, limits)
    if len(files) > 1 and all(path.suffix.lower() in TABLE_SUFFIXES for path in files):
        raise UserError("the upload has several tables: send only the one to train on")
    if len(arrays) == 2:
        arrays = [path for path in arrays if key_of(path.stem) not in LABEL_HEADERS]
    if len(files) == 2 and len(arrays) == 1:
        (labels,) = set(files) - set(arrays)
        if labels.suffix.lower() != ".npy":  # whose header was checked in the archive
            _check_unread(labels, limits)
        return read_npy(arrays[0], labels, "train", True, columns)
    return None


def _read_table(path: Path, columns: Columns, limits: Limits) -> Samples:
    numbers = itertools.count(1)

    def check_row(chosen: Columns, sample: Any) -> None:
        if chosen.path is not None:
            raise UserError(
                "the table lists image files: zip their class folders, or use `quotorch train --server`"
            )
        at_most(limits.files, rows := next(numbers), "the table's row count")
        if chosen.text is None:
            at_most(limits.features, len(sample), "the features' width")
            at_most(limits.unpacked_mb, 4 * rows * len(sample) // MEGABYTE, "the unpacked size in MB")

    _check_unread(path, limits)
    # The labels are checked later, as those of every upload are.
    return read_table(path, "train", True, columns, GUESSED, check_row, exact_labels=True)


def _check_unread(path: Path, limits: Limits) -> None:
    """Refuse a file that would take too much memory even to look at."""
    if path.suffix.lower() not in PARQUET_SUFFIXES:
        with path.open(encoding="latin-1") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), "")):
                at_most(_LONGEST_LINE, len(line), "a line's length")
                at_most(10 * limits.files, number, "the number of lines")  # a text may take several
        return
    at_most(limits.unpacked_mb, parquet_size(path, limits) // MEGABYTE, "the unpacked size in MB")
