"""A server's folder: the jobs' states in SQLite, and a folder of files for each."""

import contextlib
import json
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

import filelock
from pydantic import BaseModel, Field

from quotorch._errors import UserError

FORMAT_VERSION = 1
_OPEN = "state IN ('queued', 'running')"
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, state TEXT, details TEXT);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class QueueFullError(UserError):
    pass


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
        if not self._database.exists() and any(path.name[0] != "." for path in self.folder.glob("*")):
            raise UserError(f"{self.folder} exists, and is no store: give --store a new or empty folder")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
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
        try:
            with contextlib.closing(sqlite3.connect(self._database)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version == 0 and not (self.folder / "jobs").exists():
                    database.executescript(_SCHEMA)
                elif version > FORMAT_VERSION:
                    raise UserError(f"{self.folder} has format {version}, from a newer quotorch: upgrade")
            self.jobs()
        except sqlite3.DatabaseError as error:
            raise UserError(f"{self._database} is damaged, or not quotorch's: {error}") from error

    def token(self) -> str:
        """The token is made once and kept, so that waiting clients outlast a restart."""
        path = self.folder / "token"
        path.touch(0o600)
        if not path.read_bytes().strip():
            path.write_text(secrets.token_urlsafe(), encoding="utf-8")
        return path.read_text(encoding="utf-8").strip()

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
        return bool(self._run(f"{change} RETURNING 1", state, json.dumps(details), job))

    def forget(self, job: str) -> None:
        self._run("DELETE FROM jobs WHERE id = ?", job)

    def tidy(self, job: str) -> None:
        """Remove the files that the job's state no longer needs."""
        known, files = self.job(job), self.files(job)
        if known is None or known.ended:
            shutil.rmtree(files.folder if known is None else files.work, ignore_errors=True)

    def _jobs(self, statement: str, *values: Any) -> list[Job]:
        rows = self._run(statement, *values)
        return [Job(id=job, state=state, **json.loads(details)) for job, state, details in rows]

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with contextlib.closing(
            sqlite3.connect(self._database, timeout=60, isolation_level=None)
        ) as database:
            return database.execute(statement, values).fetchall()


def _full(most_open: int) -> QueueFullError:
    return QueueFullError(f"the queue is full, at this server's limit of {most_open:,} jobs: try again later")
