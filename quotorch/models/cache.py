"""The cache of features: one SQLite file for each network, with a row for each image or text."""

import contextlib
import hashlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from quotorch._util.errors import UserError

Value = TypeVar("Value")
_LOOK_UP = "SELECT CAST(features AS BLOB), crc FROM checked WHERE file = ?"


class Cache:
    """What is damaged counts as missing: a row that fails its checksum, or the whole of a malformed file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = sqlite3.connect(path, timeout=60)

    def look_up(self, keys: Sequence[bytes], width: int) -> tuple[np.ndarray, list[int]]:
        """A table with a row for each key, and the rows of it that are still to be computed."""
        table = np.empty((len(keys), width), dtype=np.float32)
        return table, self._rebuilding_if_damaged(lambda: self._fill(table, keys))

    def add(self, keys: Sequence[bytes], features: np.ndarray) -> None:
        rows = zip(keys, map(np.ndarray.tobytes, features), strict=True)
        entries = [(key, row, zlib.crc32(key + row)) for key, row in rows]

        def insert() -> None:
            with self._database:
                self._database.executemany("INSERT OR REPLACE INTO checked VALUES (?, ?, ?)", entries)

        self._rebuilding_if_damaged(insert)

    def close(self) -> None:
        self._database.close()

    def _fill(self, table: np.ndarray, keys: Sequence[bytes]) -> list[int]:
        missing = []
        for row, key in enumerate(keys):
            content, crc = self._database.execute(_LOOK_UP, (key,)).fetchone() or (None, None)
            if content and crc == zlib.crc32(key + content) and len(content) == table[row].nbytes:
                table[row] = np.frombuffer(content, np.float32)
            else:
                missing.append(row)
        return missing

    def _rebuilding_if_damaged(self, work: Callable[[], Value]) -> Value:
        try:
            self._prepare()
            return work()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if "locked" in str(error) or "full" in str(error):
                raise
        self.close()
        self._path.unlink(missing_ok=True)
        self._database = sqlite3.connect(self._path, timeout=60)
        self._prepare()
        return work()

    def _prepare(self) -> None:
        (page,) = self._database.execute("PRAGMA page_size").fetchone()
        if self._path.stat().st_size % page:  # SQLite would read zeros for the rest of the page
            raise sqlite3.DatabaseError("the file is cut short")
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS checked (file BLOB PRIMARY KEY, features BLOB, crc INTEGER)"
        )


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quotorch"
    return Path(os.environ.get("QUOTORCH_CACHE") or default).expanduser()


def digest_of(network: torch.nn.Module, settings: object) -> str:
    """A name for a network's weights and these settings. Indexes store it, so its value must not change."""
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]


def identity_of(path: str | Path) -> bytes:
    """A key that changes when the file does."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    return os.fsencode(f"{os.path.abspath(path)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


class NoCache:
    """For queries, which seldom come again."""

    def look_up(self, keys: Sequence[bytes], width: int) -> tuple[np.ndarray, list[int]]:
        return np.empty((len(keys), width), dtype=np.float32), list(range(len(keys)))

    def add(self, keys: Sequence[bytes], features: np.ndarray) -> None:
        pass


@contextlib.contextmanager
def opened(digest: str | None) -> Iterator[Cache | NoCache]:
    if digest is None:
        yield NoCache()
        return
    path = cache_folder() / f"features-2-{digest}.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(Cache(path)) as cache:
            yield cache
    except (sqlite3.Error, OSError) as error:
        raise UserError(
            f"cannot use the cache {path} ({error}): delete it, or set QUOTORCH_CACHE to another folder"
        ) from error
