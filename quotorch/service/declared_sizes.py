"""The sizes that files state in their headers, found without decoding them. A file may lie."""

import io
import math
import zipfile
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from quotorch._util.errors import UserError
from quotorch.data.samples import is_image_name
from quotorch.data.sheets import PARQUET_SUFFIXES
from quotorch.service.limits import MEGABYTE, Limits, at_most

ARRAYS = ".quotorch-features.npz"  # the name of an .npz that was sent as it is
_LONGEST_HEADER = 2**16  # NumPy refuses a longer one, but only after it has read it


def declared_size(folder: Path, limits: Limits) -> int:
    """About how many bytes the files of an unpacked upload take once they are read. Images aren't."""
    total = 0
    for path in folder.rglob("*"):
        if not is_image_name(path.name) and path.is_file():
            try:
                total += _size_of(path, limits)
            except (ValueError, zipfile.BadZipFile):  # its reader will refuse it, if it is read at all
                continue
    return min(total, 2 * limits.unpacked_mb * MEGABYTE)


def _size_of(path: Path, limits: Limits) -> int:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return parquet_size(path, limits)
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return array_size(file, path.name, limits)
    if path.name == ARRAYS:
        with zipfile.ZipFile(path) as archive:
            return arrays_size(archive, archive.filelist, limits)
    return 2 * path.stat().st_size  # a digit and a comma become four bytes


def arrays_size(archive: zipfile.ZipFile, arrays: list[zipfile.ZipInfo], limits: Limits) -> int:
    total = 0
    for entry in arrays:
        with archive.open(entry) as file:
            total += array_size(file, entry.filename, limits)
    return total


def array_size(file: IO[bytes], name: str, limits: Limits) -> int:
    """NumPy allocates what a header asks for, and features become float32."""
    header, npy = io.BytesIO(file.read(_LONGEST_HEADER)), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(header)
    except (ValueError, TokenError, SyntaxError, TypeError, IndexError, RecursionError) as error:
        raise UserError(f"the archive is damaged: {name!r} has no array's header") from error
    at_most(limits.files, shape[0] if shape else 1, f"the row count of {name!r}")
    return abs(math.prod(shape)) * max(4, dtype.itemsize)


def parquet_size(path: Path, limits: Limits) -> int:
    import pyarrow.parquet

    try:
        declared = pyarrow.parquet.read_metadata(path)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is no Parquet file, or is damaged: {error}") from error
    at_most(limits.files, declared.num_rows, "the table's row count")
    groups = [declared.row_group(place) for place in range(declared.num_row_groups)]
    cells = sum(group.column(place).num_values for group in groups for place in range(group.num_columns))
    at_most(2 * limits.features, cells // max(declared.num_rows, 1), "the number of cells in a row")
    return max(0, 4 * cells, sum(group.total_byte_size for group in groups))
