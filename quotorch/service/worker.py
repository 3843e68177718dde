"""The process that trains one job."""

import contextlib
import json
import os
import sys
import threading
import traceback
import warnings
import zipfile
from pathlib import Path
from typing import Any

from quotorch._torch.machine import choose_machine
from quotorch._util.errors import UserError
from quotorch._util.files import replacing
from quotorch._util.table import printable
from quotorch.models.text import CutTextWarning
from quotorch.runs.folder import Run
from quotorch.service import disk, uploads
from quotorch.service.processes import LESS_MEMORY, is_out_of_memory
from quotorch.service.store import MOST_WARNINGS, Job, Store
from quotorch.training.job import train_run
from quotorch.training.loop import TrainingWarning
from quotorch.training.settings import Settings


def work_on(job: Job, store: Store, machine: dict[str, Any]) -> None:
    files, notes = store.files(job.id), list(job.warnings)

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        _log(message)
        text = uploads.as_uploaded(message, files.data)
        # The data's warnings came with the job.
        is_new = isinstance(message, TrainingWarning | CutTextWarning)
        if is_new and text not in notes and len(notes) < MOST_WARNINGS:
            notes.append(text)
            store.update(job.id, "running", warnings=notes)

    def watch(progress: dict[str, Any]) -> None:
        store.update(job.id, "running", progress=progress)

    warnings.showwarning = note
    run = Run(files.work / job.id)
    try:
        summary = train_run(
            run,
            lambda settings: uploads.samples_in(files.data, settings.as_dict()),
            Settings.of(job.settings),
            choose_machine(**machine, progress=False),
            resume=run.state() != "new",
            watch=watch,
        )
        with replacing(files.model) as scratch, zipfile.ZipFile(scratch, "w") as model:
            for path in filter(Path.exists, run.finished_files()):
                model.write(path, path.name)
        store.update(job.id, "finished", scores=summary.scores, helped=summary.helped)
    except Exception as error:
        _log(traceback.format_exc())
        reason = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        if is_out_of_memory(error):
            reason = f"the job took more memory than the server has: {LESS_MEMORY}"
        if disk.is_full(error) or not disk.has_room(files.folder):  # libraries have their own words for it
            reason = disk.FULL
        store.update(job.id, "failed", error=printable(uploads.as_uploaded(reason, files.data)))


def _log(message: object) -> None:
    with contextlib.suppress(OSError):  # the log is on the store's disk
        print(message, file=sys.stderr)


def _end_with_the_server() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(store: str, job: str, machine: str) -> None:
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    jobs = Store(Path(store))
    if (mine := jobs.job(job)) is not None:
        work_on(mine, jobs, json.loads(machine))
