"""The server's part in admitting a job. It moves the upload's bytes, and looks at none of them."""

import dataclasses
import json
import shutil
from typing import IO

from quotorch._util.errors import UserError
from quotorch._util.files import sync
from quotorch.service import disk
from quotorch.service.limits import Limits, check_offered
from quotorch.service.store import Job, Store
from quotorch.service.validator_client import Validator
from quotorch.training.methods.base import CUSTOM
from quotorch.training.settings import Settings


def settings_from(text: str | bytes, limits: Limits) -> Settings:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the settings are no JSON: {error}") from error
    if not isinstance(given, dict):
        raise UserError('the settings must be one JSON object, such as {"dim": 64}')
    settings = Settings.of(given)
    if settings.loss == CUSTOM:
        raise UserError("a server runs no custom loss: choose one by name")
    check_offered(settings, limits)
    return settings


def admit(upload: IO[bytes], given: Settings, store: Store, validator: Validator, limits: Limits) -> Job:
    """Queue the job, once its samples are on the disk. After a refusal, nothing of it is left."""
    files = store.new_files()
    try:
        files.work.mkdir(parents=True)
        with upload, files.upload.open("wb") as copy:  # the validator needs a file with a name
            shutil.copyfileobj(upload, copy)
        count, notes = validator.ask(
            "upload", folder=str(files.folder), settings=given.as_dict(), limits=dataclasses.asdict(limits)
        )
        disk.sync_tree(files.folder)
        sync(files.folder.parent, store.folder)
        return store.add(files.id, given.as_dict(), count, notes, most_open=limits.queue)
    except BaseException:
        shutil.rmtree(files.folder, ignore_errors=True)
        raise
