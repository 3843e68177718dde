"""A server's folder: the jobs' states in SQLite, and a folder of files for each."""

import contextlib
import errno
import json
import re
import secrets
import shutil
import sqlite3
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

import filelock
from pydantic import BaseModel, Field

from quotorch._util.errors import UserError
from quotorch._util.files import sync, write_bytes
from quotorch.service import disk

FORMAT_VERSION = 1
MOST_WARNINGS = 100  # that a job keeps
# What zipfile may raise for a damaged model.zip.
ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, EOFError, OSError, RuntimeError, ValueError)
_OLDEST_SQLITE = (3, 35)  # for RETURNING
_OPEN = "state IN ('queued', 'running')"
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, state TEXT, details TEXT);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class QueueFullError(UserError):
    pass


class StoreError(UserError):
    """The database can't be used, and no request is to blame."""


class Progress(BaseModel):
    stage: Literal["training", "refitting"]
    epoch: int = Field(
        description="The last epoch that is complete or, for the method `learner`, the last trial."
    )
    epochs: int
    loss: float
    score: float | None = Field(None, description="MAP@R or few-shot accuracy, on the held-out data.")


class Job(BaseModel):
    id: str
    state: Literal["queued", "running", "finished", "failed", "cancelled"]
    created: datetime
    settings: dict[str, Any] = Field(description="The settings as they were given.")
    samples: int
    warnings: list[str]
    progress: Progress | None = Field(None, description="Null until the first epoch is complete.")
    scores: dict[str, dict[str, Any]] | None = Field(
        None,
        description="The held-out scores, as fractions, under the keys `untrained`, `pca` and `trained`.",
    )
    helped: bool | None = Field(
        None, description="Whether the trained model beat both the others, and not by luck."
    )
    error: str | None = Field(None, description="Why the job failed.")

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


@dataclass(frozen=True)
class Files:
    folder: Path

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def work(self) -> Path:
        """What is needed only until the job ends."""
        return self.folder / "work"

    @property
    def upload(self) -> Path:
        """As it was sent, until it is unpacked."""
        return self.work / "upload"

    @property
    def data(self) -> Path:
        return self.work / "data"

    @property
    def model(self) -> Path:
        return self.folder / "model.zip"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"


class Store:
    """Each change is one statement, so the server's threads and its worker need no other lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self.uploads = self.folder / "uploads"
        self._database = self.folder / "jobs.sqlite"

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Take the folder for one server, and clear what a crash has left half done."""
        _check_sqlite()
        if not self._database.exists() and any(path.name[0] != "." for path in self.folder.glob("*")):
            raise UserError(f"{self.folder} exists, and is no store: give --store a new or empty folder")
        new = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.chmod(0o700)  # also one that was there: it holds the token and the clients' data
        sync(*(folder.parent for folder in new))
        try:
            held = filelock.FileLock(self.folder / ".lock").acquire(timeout=0)
        except filelock.Timeout as error:
            raise UserError(f"another server is using {self.folder}") from error
        with held:
            self._check_format()
            self.uploads.mkdir(exist_ok=True)
            for folder in self.folder.glob("jobs/*/"):
                self.tidy(folder.name)
            yield

    def _check_format(self) -> None:
        with self._connected() as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0 and not (self.folder / "jobs").exists():
                database.executescript(_SCHEMA)
            elif version > FORMAT_VERSION:
                raise UserError(f"{self._database} has format {version}, from a newer quotorch: upgrade")
            # The files of a job that a damaged index has lost would be taken for leftovers.
            (verdict,) = database.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise self._damaged(verdict)
        self.jobs()

    def token(self) -> str:
        """The token is made once and kept, so that waiting clients outlast a restart."""
        path = self.folder / "token"
        path.touch(0o600)
        if not path.read_bytes().strip():
            write_bytes(path, secrets.token_urlsafe().encode())
        token = path.read_bytes().strip()
        if not re.fullmatch(b"[ -~]+", token):
            raise UserError(f"{path} is damaged: delete it, and the server makes a new token")
        return token.decode()

    def files(self, job: str) -> Files:
        return Files(self.folder / "jobs" / job)

    def new_files(self) -> Files:
        return self.files(secrets.token_hex(8))

    def jobs(self) -> list[Job]:
        return self._jobs("SELECT id, state, details FROM jobs ORDER BY place DESC")

    def job(self, job: str) -> Job | None:
        return next(iter(self._jobs("SELECT id, state, details FROM jobs WHERE id = ?", job)), None)

    def check_room(self, most_open: int) -> None:
        if self._run(f"SELECT count(*) FROM jobs WHERE {_OPEN}")[0][0] >= most_open:
            raise _full(most_open)

    def add(
        self, job: str, settings: dict[str, Any], samples: int, warnings: list[str], *, most_open: int
    ) -> Job:
        created = datetime.now(timezone.utc).isoformat(timespec="seconds")
        added = self._jobs(
            "INSERT INTO jobs (id, state, details) SELECT ?, 'queued', ? "
            f"WHERE (SELECT count(*) FROM jobs WHERE {_OPEN}) < ? RETURNING id, state, details",
            job,
            json.dumps({"created": created, "settings": settings, "samples": samples, "warnings": warnings}),
            most_open,
        )
        if not added:
            raise _full(most_open)
        return added[0]

    def start_next(self) -> str | None:
        """The oldest job that hasn't ended, which after a restart is the one that was running."""
        for (job,) in self._run(f"SELECT id FROM jobs WHERE {_OPEN} ORDER BY place LIMIT 1"):
            if self.update(job, "running"):
                return job
        return None

    def update(self, job: str, state: str, **details: Any) -> bool:
        """Set the job's state and details. If it has ended or is gone, change nothing and return False."""
        change = f"UPDATE jobs SET state = ?, details = json_patch(details, ?) WHERE id = ? AND {_OPEN}"
        run = self._run_to_make_room if state in ("finished", "failed") else self._run
        return bool(run(f"{change} RETURNING 1", state, json.dumps(details), job))

    def forget(self, job: str) -> None:
        statement = "DELETE FROM jobs WHERE id = ?"
        try:
            self._run(statement, job)
        except OSError:  # SQLite has no room for its journal, so the files go first
            shutil.rmtree(self.files(job).folder, ignore_errors=True)
            self._run_to_make_room(statement, job)

    def tidy(self, job: str) -> None:
        """Remove the files that the job's state no longer needs."""
        known, files = self.job(job), self.files(job)
        if known is None or known.ended:
            shutil.rmtree(files.folder if known is None else files.work, ignore_errors=True)

    def _jobs(self, statement: str, *values: Any) -> list[Job]:
        rows = self._run(statement, *values)
        try:
            return [Job(id=job, state=state, **json.loads(details)) for job, state, details in rows]
        except (ValueError, TypeError) as error:
            raise self._damaged("a job's record can't be read") from error

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._connected() as database:
            return database.execute(statement, values).fetchall()

    def _run_to_make_room(self, statement: str, *values: Any) -> list[Any]:
        """For a change that lets files go. As a last resort it is made with no journal on the disk."""
        with contextlib.suppress(OSError):
            return self._run(statement, *values)
        with self._connected() as database:
            database.execute("PRAGMA journal_mode = MEMORY")
            return database.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """A full disk raises the OSError that it would for any other file."""
        try:
            with contextlib.closing(
                sqlite3.connect(self._database, timeout=60, isolation_level=None)
            ) as database:
                # Removing the journal is what commits, and by default that is not synced.
                database.execute("PRAGMA synchronous = EXTRA")
                yield database
        except (sqlite3.DatabaseError, UnicodeError) as error:
            # SQLite reports a quota, or a lack of inodes, as any other failure to write.
            unwritten = re.search("I/O error|unable to open", str(error))
            if "disk is full" in str(error) or (unwritten and not disk.has_room(self.folder)):
                raise OSError(errno.ENOSPC, "No space left on device", str(self._database)) from error
            if unwritten or re.search("locked|readonly", str(error)):
                raise StoreError(f"{self._database} can't be used: {error}") from error
            raise self._damaged(error) from error

    def _damaged(self, reason: object) -> StoreError:
        return StoreError(f"{self._database} is damaged, or not quotorch's: {' '.join(str(reason).split())}")


def _check_sqlite() -> None:
    with contextlib.closing(sqlite3.connect(":memory:")) as database, contextlib.suppress(sqlite3.Error):
        database.execute("SELECT json_patch('{}', '{}')")
        if sqlite3.sqlite_version_info >= _OLDEST_SQLITE:
            return
    raise UserError(
        f"the server needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later with its JSON functions, and "
        f"this Python has {sqlite3.sqlite_version}: use a newer Python, such as conda's or uv's"
    )


def _full(most_open: int) -> QueueFullError:
    return QueueFullError(f"the queue is full, at this server's limit of {most_open:,} jobs: try again later")
