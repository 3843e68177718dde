"""Unpacks an upload. No name in an archive, and no size that it declares, is trusted."""

import contextlib
import errno
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from quotorch._util.errors import UserError
from quotorch.data.samples import is_image_name
from quotorch.service.declared_sizes import ARRAYS, arrays_size
from quotorch.service.limits import MEGABYTE, Limits, TooLargeError, at_most
from quotorch.service.uploads import ENTRY_BYTES, LISTING, TABLE

_DEEPEST = 32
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
        if size > max(ENTRY_BYTES * self.limits.files, _LONGEST_ENDING):
            raise TooLargeError("the archive's list of names is too long: send fewer files, or shorter names")
        content = self.file.read(size)
        at_most(self.limits.files, content.count(_ENTRY_MARK), "the archive's file count")
        return content

    def seekable(self) -> bool:
        """ZipFile asks, and before Python 3.11 an upload's temporary file has no such method."""
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


def unpack(upload: IO[bytes], folder: Path, limits: Limits) -> None:
    """Unpack into the new `folder`. Nothing is written unless the archive's directory keeps to the limits."""
    start = upload.read(6)
    upload.seek(0)
    if start == np.lib.format.MAGIC_PREFIX:
        raise UserError("an .npy has no labels: zip it with a file of them, or send an .npz")
    if start and not start.startswith((b"PK\x03\x04", b"PK\x05\x06")) and not zipfile.is_zipfile(upload):
        _copy(upload, folder / f"{TABLE}{'.parquet' if start.startswith(b'PAR1') else '.csv'}")
        return
    with _naming_damage():
        if not zipfile.is_zipfile(upload):
            raise UserError("the upload is no zip or .npz archive, or is cut short")
        watched = _DirectoryLimit(upload, limits)
        archive = zipfile.ZipFile(cast(IO[bytes], watched))
        watched.limits = None
        _check_size(sum(entry.file_size for entry in archive.filelist), limits)
        paths = {entry: _path_of(entry) for entry in archive.filelist}
        _check_count(paths, limits)
        folder.mkdir(parents=True)
        arrays = [entry for entry, path in paths.items() if path and path.suffix.lower() == ".npy"]
        if len(arrays) == len(paths) or len(list(filter(None, paths.values()))) == 2:  # or else none is read
            _check_size(arrays_size(archive, arrays, limits), limits)
        if paths and len(arrays) == len(paths):
            _copy(upload, folder / ARRAYS)
            return
        for entry, path in paths.items():
            if path is not None and path.parts[0] != ARRAYS:
                _extract(archive, entry, folder, path)


def _copy(upload: IO[bytes], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    upload.seek(0)
    with path.open("wb") as file:
        shutil.copyfileobj(upload, file)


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


def _check_count(paths: dict[zipfile.ZipInfo, Path | None], limits: Limits) -> None:
    """A folder that a path implies costs as much to make as one that has an entry."""
    known = {_parts_of(_name_of(entry)) for entry, path in paths.items() if path is None}
    wanted = [path.parts for path in paths.values() if path is not None]
    if (LISTING,) in wanted:  # the client gives each image a folder, so that it keeps its name
        known |= {parts[:1] for parts in wanted if len(parts) == 2 and parts[0].isdigit()}
    count = len(paths)
    for parts in wanted:
        implied = {parts[:depth] for depth in range(1, len(parts))} - known
        known |= implied
        count += len(implied)
        if count > limits.files:
            raise TooLargeError(
                f"the archive's file count, with its folders, is past this server's limit of {limits.files:,}"
            )


def _name_of(entry: zipfile.ZipInfo) -> str:
    if entry.flag_bits & _UTF8_NAMES or entry.filename != entry.orig_filename:
        return entry.filename
    return entry.filename.encode("cp437").decode(errors="replace")  # macOS writes UTF-8 without saying so


def _parts_of(name: str) -> tuple[str, ...]:
    return tuple(part for part in re.split(r"[/\\]", name) if part not in ("", "."))


def _path_of(entry: zipfile.ZipInfo) -> Path | None:
    """Where the entry goes in the folder, or None if it is not needed."""
    name = _name_of(entry)
    if "\N{REPLACEMENT CHARACTER}" in name and name != entry.filename:
        if not is_image_name(name):
            return None
        raise UserError(
            f"the archive doesn't say which code page the name {name!r} is in: make it with "
            "`python -m zipfile -c photos.zip photos`, or send the folder with `quotorch train --server`"
        )
    name, parts = name.replace("\\", "/"), _parts_of(name)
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
