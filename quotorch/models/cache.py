"""The cache of features: one SQLite file for each network, with a row for each image or text."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from quotorch._errors import UserError


class Cache:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def look_up(self, keys: Sequence[bytes], width: int) -> tuple[np.ndarray, list[int]]:
        """A table with a row for each key, and the rows of it that are still to be computed."""
        table, missing = np.empty((len(keys), width), dtype=np.float32), []
        for row, key in enumerate(keys):
            found = self._database.execute("SELECT features FROM images WHERE file = ?", (key,)).fetchone()
            if found is None:
                missing.append(row)
            else:
                table[row] = np.frombuffer(found[0], np.float32)
        return table, missing

    def add(self, keys: Sequence[bytes], features: np.ndarray) -> None:
        with self._database:
            entries = [(key, row.tobytes()) for key, row in zip(keys, features, strict=True)]
            self._database.executemany("INSERT OR REPLACE INTO images VALUES (?, ?)", entries)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quotorch"
    return Path(os.environ.get("QUOTORCH_CACHE") or default).expanduser()


def digest_of(network: torch.nn.Module, settings: object) -> str:
    """A name for all that a network's features depend on: its weights, and these settings."""
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]


@contextlib.contextmanager
def opened(digest: str) -> Iterator[Cache]:
    path = cache_folder() / f"features-1-{digest}.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS images (file BLOB PRIMARY KEY, features BLOB)")
            yield Cache(database)
    except (sqlite3.Error, OSError) as error:
        raise UserError(
            f"cannot use the cache {path} ({error}): delete it, or set QUOTORCH_CACHE to another folder"
        ) from error
