"""The one way in which quotorch writes a file: whole or not at all, and never over a user's own."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quotorch._util.errors import UserError

SCRATCH_PATTERN = ".quotorch-*.partial"
PICTURE_MARK = "Drawn by quotorch"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path for a file or a folder, which then takes the place of `path`.

    Each writer has its own scratch path. A file that is replaced keeps its permissions.
    """
    path = path.resolve()  # a link stays, and its target is replaced
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(SCRATCH_PATTERN.replace("*", secrets.token_hex(8)))
    try:
        if path.is_file():
            _create_like(scratch, path)
        yield scratch
        sync(*scratch.glob("**/*"), scratch)
        if path.is_dir():
            path.rmdir()
        scratch.replace(path)
        sync(path.parent)
    finally:
        shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink(missing_ok=True)


def _create_like(scratch: Path, path: Path) -> None:
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))
    scratch.touch(0o600)
    with contextlib.suppress(OSError, AttributeError):  # only root may set the owner, and Windows has none
        os.chown(scratch, -1, path.stat().st_gid)
        os.chown(scratch, path.stat().st_uid, -1)
    shutil.copymode(path, scratch)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def sync(*paths: str | Path) -> None:
    """Flush each file's content, or each folder's list of names."""
    for path in paths:
        is_folder = os.path.isdir(path)
        if is_folder and (os.name == "nt" or not os.access(path, os.R_OK)):  # it can't be opened
            continue
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if not is_folder or error.errno != errno.EINVAL:  # some network file systems sync only files
                raise
        finally:
            os.close(descriptor)


def check_replaceable(path: Path, mark: str, kind: str) -> None:
    """An output replaces only an empty file, or one of its own kind, which holds the text `mark`."""
    if path.is_dir() or (path.exists() and path.stat().st_size and mark.encode() not in path.read_bytes()):
        raise UserError(
            f"{path} exists, and is no {kind} that quotorch wrote: delete it, or give another name"
        )


def save_figure(figure: Any, path: Path, *, dpi: int) -> None:
    """Save a matplotlib figure, in the format of the path's suffix."""
    check_replaceable(path, PICTURE_MARK, "picture")
    kind = path.suffix[1:].lower() or "png"
    if kind in ("png", "pdf", "svg", "eps", "ps"):
        marked = {"metadata": {"Creator": PICTURE_MARK}}
    else:
        marked = {"pil_kwargs": {"comment": PICTURE_MARK}}
    with replacing(path) as scratch:
        figure.savefig(scratch, format=kind, dpi=dpi, **marked)
