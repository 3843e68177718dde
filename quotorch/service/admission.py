"""A job is admitted by making its plan, so that a bad one is refused at once and never queued."""

import math
import warnings
from collections.abc import Callable

from quotorch.data import Samples
from quotorch.models.names import MINILM
from quotorch.service import archive, uploads
from quotorch.service.declared_sizes import declared_size
from quotorch.service.limits import MEGABYTE, Limits, at_most, check_offered
from quotorch.service.store import MOST_WARNINGS, Files
from quotorch.training.methods.base import StepwiseMethod
from quotorch.training.plan import Plan, make_plan
from quotorch.training.settings import Settings

Allow = Callable[[float, float], None]  # is told the bytes of memory and the seconds that a step may take
FOR_A_NETWORK = (math.inf, 3600)  # the server's owner chose it, and it may have to be downloaded
_LEARNER_EPOCHS = 10  # what the method "learner", which has no epochs, counts as in a job's size


def examine(files: Files, given: Settings, limits: Limits, allow: Allow) -> tuple[int, list[str]]:
    """Unpack the upload and plan its job. Gives the number of samples, and the warnings."""
    allow(_memory_for(files.upload.stat().st_size, limits), _seconds_for(limits.unpacked_mb * MEGABYTE))
    with files.upload.open("rb") as upload:
        archive.unpack(upload, files.data, limits)
    files.upload.unlink()
    size = declared_size(files.data, limits)
    allow(_memory_for(size, limits), _seconds_for(size))
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always", UserWarning)
        samples = uploads.samples_in(files.data, given.as_dict(), limits)
        if samples.features is None:
            allow(*FOR_A_NETWORK)
        count = len(plan_within(limits, samples, given).samples)
    notes = [uploads.as_uploaded(one.message, files.data) for one in raised if one.category is UserWarning]
    return count, notes[:MOST_WARNINGS]


def _memory_for(size: int, limits: Limits) -> int:
    """Ample for an honest upload: planning copies the features a few times, and each sample has a name."""
    return 500 * MEGABYTE + 2500 * limits.files + 8 * size


def _seconds_for(size: int) -> float:
    return 120 + size / MEGABYTE


def plan_within(limits: Limits, samples: Samples, given: Settings) -> Plan:
    """The plan that training will make, if it keeps to the limits. The client tries it before it uploads."""
    # First, as planning builds the network that is named.
    check_offered(
        given.model_copy(update={"text_model": given.text_model or MINILM} if samples.is_text else {}), limits
    )
    return make_plan(samples, given, check_size=lambda plan: _check_size(plan, limits))


def _check_size(plan: Plan, limits: Limits) -> None:
    s = plan.settings
    check_offered(s.model_copy(update={"image_size": None}), limits)  # a backbone's own size is always taken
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
