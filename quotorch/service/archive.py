"""Uploaded archives, of images or of arrays. No name in one, and no size that it declares, is trusted."""

import contextlib
import errno
import json
import math
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, cast

import numpy as np

from quotorch._errors import UserError
from quotorch.data import Samples
from quotorch.data.arrays import read_arrays
from quotorch.data.reading import read_folder, unwrapped
from quotorch.data.samples import is_image_name
from quotorch.service.limits import MEGABYTE, Limits, TooLargeError, at_most

# The client lists each image and its label in this file, so that any text can be a label.
LISTING = ".quotorch-labels.json"
ARRAYS = ".quotorch-features.npz"
_DEEPEST = 32
_ENTRY_BYTES = 1000  # of an archive's directory, or of the listing, for one file
_ENTRY_MARK = b"PK\x01\x02"  # begins each entry of the directory
_LONGEST_ENDING = 2**17  # more than the record that ends an archive can take, with its comment
_UTF8_NAMES, _ENCRYPTED = 0x800, 0x1


class _DirectoryLimit:
    """A file that refuses to give ZipFile too long a directory, which it would parse whole as it opens."""

    def __init__(self, file: IO[bytes], limits: Limits) -> None:
        self.file = file
        self.limits: Limits | None = limits  # None once the directory has been read

    def read(self, size: int = -1) -> bytes:
        if self.limits is None:
            return self.file.read(size)
        if size > max(_ENTRY_BYTES * self.limits.files, _LONGEST_ENDING):
            raise TooLargeError("the archive's list of names is too long: send fewer files, or shorter names")
        content = self.file.read(size)
        at_most(self.limits.files, content.count(_ENTRY_MARK), "the archive's file count")
        return content

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


def unpack(upload: IO[bytes], folder: Path, limits: Limits) -> None:
    """Unpack into the new `folder`. Nothing is written unless the archive's directory keeps to the limits."""
    with _naming_damage():
        if not zipfile.is_zipfile(upload):
            raise UserError("the upload is no zip or .npz archive, or is cut short")
        watched = _DirectoryLimit(upload, limits)
        archive = zipfile.ZipFile(cast(IO[bytes], watched))
        watched.limits = None
        _check_size(sum(entry.file_size for entry in archive.filelist), limits)
        paths = {entry: _path_of(entry) for entry in archive.filelist}
        folder.mkdir(parents=True)
        if paths and all(entry.filename.endswith(".npy") for entry in paths):
            _check_arrays(archive, limits)
            upload.seek(0)
            with (folder / ARRAYS).open("wb") as file:
                shutil.copyfileobj(upload, file)
            return
        for entry, path in paths.items():
            if path is not None and path.parts[0] != ARRAYS:
                _extract(archive, entry, folder, path)


def samples_in(folder: Path) -> Samples:
    """Tables and published layouts are not read, as they could name any file of the server."""
    if (folder / ARRAYS).is_file():
        return read_arrays(folder / ARRAYS, labelled=True)
    if (folder / LISTING).is_file():
        return _listed(folder)
    return read_folder(unwrapped(folder), "train", labelled=True)


def as_uploaded(message: object, folder: Path) -> str:
    """The message with the client's names for the files, and none of the server's."""
    text = str(message).replace(str(folder / ARRAYS), "the upload")
    return re.sub(re.escape(str(folder)) + r"([/\\]?)", lambda found: "" if found[1] else "the upload", text)


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        ValueError,
        NotImplementedError,
        OverflowError,
        OSError,
    ) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # which a seek before the start gives
            raise
        raise UserError(f"the archive is damaged: {error}") from error


def _check_size(size: int, limits: Limits) -> None:
    at_most(limits.unpacked_mb, -(-size // MEGABYTE), "the unpacked size in MB")


def _path_of(entry: zipfile.ZipInfo) -> Path | None:
    """Where the entry goes in the folder, or None if it is not needed."""
    name = entry.filename
    if not entry.flag_bits & _UTF8_NAMES and name == entry.orig_filename:
        name = name.encode("cp437").decode(errors="replace")  # macOS writes UTF-8 without saying so
        if "\N{REPLACEMENT CHARACTER}" in name:
            if not is_image_name(name):
                return None
            raise UserError(
                f"the archive doesn't say which code page the name {name!r} is in: make it with "
                "`python -m zipfile -c photos.zip photos`, or send the folder with `quotorch train --server`"
            )
    name = name.replace("\\", "/")
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if (
        name.startswith("/")
        or ".." in parts
        or re.match("[A-Za-z]:/", name)
        or any(Path(p).anchor for p in parts)
    ):
        raise UserError(f"the archive's path {name!r} leads out of its folder")
    if len(parts) > _DEEPEST:
        raise UserError(f"the archive's path {name!r} is more than {_DEEPEST} folders deep")
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise UserError(f"{name!r} in the archive is a link: zip the file itself")
    if entry.flag_bits & _ENCRYPTED:
        raise UserError(f"{name!r} in the archive is encrypted: zip it without a password")
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate without bound
        raise UserError(f"{name!r} in the archive has an unusual compression: use deflate, or none")
    return Path(*parts) if parts and not name.endswith("/") and "__MACOSX" not in parts else None


def _extract(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, folder: Path, path: Path) -> None:
    try:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(entry) as source, (folder / path).open("xb") as target:
            shutil.copyfileobj(source, target)  # ZipFile stops at the declared size
    except (FileExistsError, NotADirectoryError) as error:
        raise UserError(f"the archive uses the name of {path.as_posix()!r} twice") from error
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise UserError(f"the archive's name {path.as_posix()!r} is too long") from error


def _check_arrays(archive: zipfile.ZipFile, limits: Limits) -> None:
    """NumPy allocates what a header asks for, and features become float32."""
    total = 0
    for entry in archive.filelist:
        with archive.open(entry) as file:
            first = np.lib.format.read_magic(file) == (1, 0)
            try:
                shape, _, dtype = (
                    np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                )(file)
            except (TokenError, SyntaxError, TypeError, RecursionError) as error:
                raise UserError(
                    f"the archive is damaged: {entry.filename!r} has no array's header"
                ) from error
        at_most(limits.files, shape[0] if shape else 1, f"the row count of {entry.filename!r}")
        total += abs(math.prod(shape)) * max(4, dtype.itemsize)
    _check_size(total, limits)


def _listed(folder: Path) -> Samples:
    files = {path.relative_to(folder).as_posix(): str(path) for path in folder.rglob("*") if path.is_file()}
    if (folder / LISTING).stat().st_size > _ENTRY_BYTES * len(files):
        raise TooLargeError(f"the labels and names are longer than {_ENTRY_BYTES} bytes an image")
    try:
        labels = json.loads((folder / LISTING).read_bytes())
        if not labels or not all(isinstance(label, str) for label in labels.values()):
            raise ValueError("labels must be text")
        return Samples([files[name] for name in labels], list(labels.values()))
    except (ValueError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(f"{LISTING} must map files of the archive to their labels: {error!r}") from error
