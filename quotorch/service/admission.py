"""A job is admitted by making its plan, so that a bad one is refused at once and never queued."""

import json
import shutil
import threading
import warnings
from typing import IO

from quotorch._errors import UserError
from quotorch.data import Samples
from quotorch.data.samples import Columns
from quotorch.models.names import MINILM
from quotorch.service import archive, uploads
from quotorch.service.limits import Limits, at_most
from quotorch.service.store import Job, Store
from quotorch.training.common import CommonOptions
from quotorch.training.methods.base import CUSTOM, StepwiseMethod
from quotorch.training.plan import Plan, make_plan
from quotorch.training.settings import Settings

# Features are in memory while they are checked, and Python collects warnings for all threads together.
_one_at_a_time = threading.Lock()
_LEARNER_EPOCHS = 10  # what the method "learner", which has no epochs, counts as in a job's size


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
    _check_offered(settings, limits)
    return settings


def admit(upload: IO[bytes], given: Settings, store: Store, limits: Limits) -> Job:
    """Queue the job. After a refusal, nothing of it is left."""
    files = store.new_files()
    try:
        archive.unpack(upload, files.data, limits)
        with _one_at_a_time, warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", UserWarning)
            samples = uploads.samples_in(files.data, Columns.named_in(given.as_dict()), limits)
            count = len(plan_within(limits, samples, given).samples)
        notes = [
            uploads.as_uploaded(one.message, files.data) for one in raised if one.category is UserWarning
        ]
        return store.add(files.id, given.as_dict(), count, notes, most_open=limits.queue)
    except BaseException as error:
        shutil.rmtree(files.folder, ignore_errors=True)
        if isinstance(error, UserError):
            raise type(error)(uploads.as_uploaded(error, files.data)) from error
        raise


def plan_within(limits: Limits, samples: Samples, given: Settings) -> Plan:
    """The plan that training will make, if it keeps to the limits. The client tries it before it uploads."""
    # First, as planning builds the network that is named.
    _check_offered(
        given.model_copy(update={"text_model": given.text_model or MINILM} if samples.is_text else {}), limits
    )
    return make_plan(samples, given, check_size=lambda plan: _check_size(plan, limits))


def _check_offered(settings: CommonOptions, limits: Limits) -> None:
    if settings.backbone is not None and settings.backbone not in limits.backbones:
        raise UserError(
            f"this server has no backbone {settings.backbone!r}: choose one of {', '.join(limits.backbones)}"
        )
    if settings.text_model is not None and settings.text_model not in limits.text_models:
        raise UserError(
            f"this server has no text model {settings.text_model!r}: choose one of "
            f"{', '.join(limits.text_models)}"
        )
    at_most(limits.epochs, settings.epochs or 0, "--epochs")
    at_most(limits.image_size, settings.image_size or 0, "--image-size")


def _check_size(plan: Plan, limits: Limits) -> None:
    s = plan.settings
    _check_offered(s.model_copy(update={"image_size": None}), limits)  # a backbone's own size is always taken
    at_most(
        limits.job_size,
        len(plan.samples) * (s.epochs or _LEARNER_EPOCHS),
        "the job's size, samples × epochs,",
    )
    at_most(limits.features, plan.architecture.features, "the features' width")
    if not isinstance(s, StepwiseMethod):
        return
    at_most(limits.batch, s.samples_a_step(), "the batch size")
    if s.finetune:
        at_most(limits.batch_pixels, s.samples_a_step() * s.image_size**2, "a batch's pixel count")
