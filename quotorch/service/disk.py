"""A disk that fills up, or loses its power."""

import errno
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from quotorch._util.files import sync

FULL = "the server's disk is full: delete jobs that are no longer needed"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SYNCS_AT_ONCE = 16  # a file system serves those that wait together with one flush


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def has_room(folder: Path) -> bool:
    """Found by writing, as the free space doesn't show a quota or a lack of inodes."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(2**16))
    except OSError as error:
        return not is_full(error)
    return True


def sync_tree(folder: Path) -> None:
    """Flush the folder and all that is in it."""

    def flush(parent: str, names: list[str]) -> None:
        sync(*(os.path.join(parent, name) for name in names))

    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        pending = []
        for parent, _, files in os.walk(folder):
            names = [*files, os.curdir]
            pending += [pool.submit(flush, parent, names[at : at + 16]) for at in range(0, len(names), 16)]
            while len(pending) > 4 * _SYNCS_AT_ONCE:
                pending.pop(0).result()
        for one in pending:
            one.result()
