"""Takes the jobs in turn, each in a process of its own."""

import contextlib
import json
import logging
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

from quotorch.service.limits import MEGABYTE
from quotorch.service.processes import LESS_MEMORY, memory_of, spare_memory, spawn
from quotorch.service.store import Store, StoreError

_POLL_SECONDS = 0.2
_SHUTDOWN_SECONDS = 3
_RETRY_SECONDS = 3


class Runner:
    def __init__(self, store: Store, machine: dict[str, Any], memory_mb: int) -> None:
        self._store, self._machine, self._memory_mb = store, machine, memory_mb
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._workers: dict[str, subprocess.Popen[bytes]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A job that is running at the end stays so in the store, and resumes at the next start."""
        thread = threading.Thread(target=self._work, daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._stopping.set()
                for worker in self._workers.values():
                    worker.kill()
            thread.join()

    def abandon(self, job: str) -> None:
        """Stop the worker of a job that was cancelled or deleted, and then remove its files."""
        with self._lock:
            if job in self._workers:
                self._workers[job].kill()
                self._workers[job].wait()
        self._store.tidy(job)

    def _work(self) -> None:
        log, said = logging.getLogger(__name__), ""
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                self._run_next()
                said = ""
            except Exception as error:  # such as a full disk, which may pass
                if str(error) != said:
                    foreseen = isinstance(error, OSError | StoreError)
                    log.error("Cannot run the next job: %s", error, exc_info=not foreseen)
                said = str(error)
                self._stopping.wait(_RETRY_SECONDS)

    def _run_next(self) -> None:
        with self._lock:
            job = None if self._stopping.is_set() else self._store.start_next()
            if job is None:
                return
            try:
                worker = self._workers[job] = self._spawn(job)
            except OSError as error:
                self._store.update(job, "failed", error=f"the worker could not start: {error.strerror}")
                self._store.tidy(job)
                return
        with worker:
            code = self._wait_for(worker, job)
        with self._lock:
            del self._workers[job]
        left = self._store.job(job)
        # What killed the worker may be about to reach the server too. That is no fault of the job.
        if left is not None and not left.ended and not self._stopping.wait(_SHUTDOWN_SECONDS):
            reason = (
                f"was killed by signal {-code}, perhaps for lack of memory"
                if code < 0
                else f"exited with {code}: see jobs/{job}/log.txt in the server's store"
            )
            self._store.update(job, "failed", error=f"the worker {reason}")
        self._store.tidy(job)

    def _wait_for(self, worker: subprocess.Popen[bytes], job: str) -> int:
        """The worker's exit code. It is killed if it takes too much memory."""
        most = min(self._memory_mb * MEGABYTE, spare_memory())
        while memory_of(worker) <= most:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return worker.wait(_POLL_SECONDS)
        worker.kill()
        code = worker.wait()
        error = f"the job took more than the {most / MEGABYTE:,.0f} MB of memory that this server gives one"
        self._store.update(job, "failed", error=f"{error}: {LESS_MEMORY}")
        return code

    def _spawn(self, job: str) -> subprocess.Popen[bytes]:
        files = self._store.files(job)
        arguments = str(self._store.folder), job, json.dumps(self._machine)
        with files.log.open("ab") as log:
            return spawn("worker", *arguments, cache=str(files.work / "cache"), stdout=log, stderr=log)
