"""All that can be known about a job before it trains, so that a bad one is refused and not queued."""

import functools
import json
import shutil
import threading
import warnings
from pathlib import Path
from typing import IO

import torch

from quotorch._errors import UserError
from quotorch.service import archive
from quotorch.service.limits import Limits, at_most
from quotorch.service.store import Job, Store
from quotorch.training import defaults
from quotorch.training.backbones import build_backbone
from quotorch.training.data import Samples
from quotorch.training.model import Backbone
from quotorch.training.preparation import check_batches, divide, trainable
from quotorch.training.settings import Settings

# Features are in memory while they are checked, and Python collects warnings for all threads together.
_one_at_a_time = threading.Lock()


def settings_from(text: str | bytes, limits: Limits) -> Settings:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the settings are no JSON: {error}") from error
    if not isinstance(given, dict):
        raise UserError('the settings must be one JSON object, such as {"dim": 64}')
    s = Settings.of(given)
    if s.loss == "custom":
        raise UserError("a server runs no custom loss: choose one by name")
    check_offered(s, limits)
    return s


def check_offered(s: Settings, limits: Limits) -> None:
    if s.backbone is not None and s.backbone not in limits.backbones:
        raise UserError(
            f"this server has no backbone {s.backbone!r}: choose one of {', '.join(limits.backbones)}"
        )
    at_most(limits.epochs, s.epochs or 0, "--epochs")
    at_most(limits.image_size, s.image_size or 0, "--image-size")


def admit(upload: IO[bytes], given: Settings, store: Store, limits: Limits) -> Job:
    """The queued job. After a refusal, nothing of it is left."""
    files = store.new_files()
    try:
        archive.unpack(upload, files.data, limits)
        with _one_at_a_time, warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", UserWarning)
            count = _checked_samples(files.data, given, limits)
        notes = [
            archive.as_uploaded(one.message, files.data) for one in raised if one.category is UserWarning
        ]
        return store.add(files.id, given.as_dict(), count, notes, most_open=limits.queue)
    except BaseException as error:
        shutil.rmtree(files.folder, ignore_errors=True)
        if isinstance(error, UserError):
            raise type(error)(archive.as_uploaded(error, files.data)) from error
        raise


def within_limits(read: Samples, given: Settings, limits: Limits) -> tuple[Samples, Settings]:
    """The checks that need no backbone, so that a client can make them too."""
    samples = trainable(read, given)
    s = defaults.completed(given, images=samples.features is None)
    check_offered(s, limits)
    _check_job_size(samples, s, limits)
    if samples.features is not None:
        _check_width(samples.features.shape[1], limits)
    return samples, s


def _check_job_size(samples: Samples, s: Settings, limits: Limits) -> None:
    at_most(limits.job_size, len(samples) * (s.epochs or 1), "the job's size, samples × epochs,")


def _check_width(width: int, limits: Limits) -> None:
    at_most(limits.features, width, "the features' width")


def _checked_samples(folder: Path, given: Settings, limits: Limits) -> int:
    samples, s = within_limits(archive.samples_in(folder), given, limits)
    if samples.features is None:
        width, side = backbone_shape(s.backbone, s.image_size)
        _check_width(width, limits)
    else:
        width, side = samples.features.shape[1], 0
    s, holdout = divide(s, samples, width)
    _check_job_size(samples, s, limits)  # again, now that the default number of epochs is known
    batch = defaults.batch_size(s) * (2 if s.method == "two-stream" else 1)
    at_most(limits.batch, batch, "the batch size")
    at_most(limits.batch_pixels, batch * side**2 if s.finetune else 0, "a batch's pixel count")
    check_batches(s, samples, holdout)
    return len(samples)


@functools.lru_cache
def backbone_shape(name: str, size: int | None) -> tuple[int, int]:
    """The features' width and the images' side, without weights or a download."""
    with torch.device("meta"):
        backbone = Backbone(*build_backbone(name, pretrained=False, size=size), pretrained=False)
        return backbone.width(), backbone.preprocessing.size
