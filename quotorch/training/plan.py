"""From settings and data to a plan: all that can be decided, and refused, before any feature is computed."""

import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quotorch._errors import UserError
from quotorch.data import Samples
from quotorch.data.holdout import Holdout, hold_out, without_lone_samples
from quotorch.data.images import Preprocessing
from quotorch.data.samples import some_of
from quotorch.models.backbones import backbone_shape
from quotorch.models.embedder import Architecture
from quotorch.models.names import DINO, SCRATCH
from quotorch.training.methods.base import Method
from quotorch.training.options import flag, option_of
from quotorch.training.settings import OPTIONS, Settings, named

_FROZEN_STEPS = 600  # about how many steps a head needs on fixed features


@dataclass(frozen=True)
class Plan:
    settings: Method  # with every default filled in, or "auto" where only the features can decide
    samples: Samples  # those that are trained on or held out
    holdout: Holdout
    architecture: Architecture
    preprocessing: Preprocessing | None  # None if the samples are features

    def usable(self, rows: Tensor, codes: Tensor) -> Tensor:
        """These rows without the classes that are too small for the method."""
        sizes = codes[rows].bincount()
        return rows[torch.isin(sizes[codes[rows]], self.settings.usable_sizes(sizes[sizes > 0]))]


def make_plan(read: Samples, given: Settings, *, check_size: Callable[[Plan], None] | None = None) -> Plan:
    """`check_size` may refuse the plan before its batches are tried, as a server does with a large job."""
    settings = _completed(given, images=read.features is None)
    samples = without_lone_samples(settings.arranged(read))
    if samples.features is None:
        width, preprocessing = backbone_shape(settings.backbone, settings.image_size)
        settings = settings.filled(image_size=preprocessing.size)
    else:
        width, preprocessing = samples.features.shape[1], None
    codes = samples.codes()
    holdout = hold_out(codes, settings.validation, settings.seed, samples.groups)
    s = _sized(settings, codes[holdout.training].unique(return_counts=True)[1], width)
    architecture = Architecture(
        s.backbone, bool(s.pretrained), width, s.dim, s.head, s.metric, s.learns_distance()
    )
    plan = Plan(s, samples, holdout, architecture, preprocessing)
    if check_size is not None:
        check_size(plan)
    _check_batches(plan, codes)
    return plan


def _completed(given: Settings, *, images: bool) -> Method:
    """Fill in the defaults that need no look at the data, and refuse options that would have no effect."""
    if given.backbone and not images:
        raise UserError("--backbone has no effect on features: drop it, or give images")
    settings = given.for_method()
    settings = settings.model_copy(update={"backbone": given.backbone or DINO} if images else {})
    settings = settings.filled(loss=settings.losses[0])
    for name, field in type(settings).model_fields.items():
        option = option_of(field)
        if getattr(settings, name) is None and option.applies(settings):
            settings = settings.filled(
                **{name: option.default(settings) if callable(option.default) else option.default}
            )
    if settings.backbone == SCRATCH and settings.pretrained:
        raise UserError(f"{SCRATCH} has no published weights: drop --pretrained")
    if settings.loss not in settings.losses:
        choices = " or ".join(named(settings.losses))
        raise UserError(f"--method {settings.method} takes no --loss {settings.loss}: choose {choices}")
    settings.check()
    for name in given.as_dict():
        needs = OPTIONS[name].needs
        if needs is not None and not needs.holds(settings):
            raise UserError(f"{flag(name)} has no effect here: it needs {needs.words}")
    return settings


def _sized(settings: Method, class_sizes: Tensor, width: int) -> Method:
    """Fill in the defaults that depend on the training classes and on the features' width."""
    s = settings.filled(dim=min(64, width))
    if s.dim > width:
        raise UserError(f"--dim is {s.dim}, but there are only {width} features to embed: lower it")
    s = s.sized(class_sizes)
    if s.finetune:
        return s.filled(epochs=10 if s.pretrained else 30)
    epochs = math.ceil(_FROZEN_STEPS * s.batch_size() / int(s.usable_sizes(class_sizes).sum()))
    return s.filled(epochs=min(100, max(10, epochs)))


def _check_batches(plan: Plan, codes: Tensor) -> None:
    """Refuse batches that the data can't fill, and name the classes that are too small for them."""
    samples, small = plan.samples.without_features(), set()
    for rows in [plan.holdout.training, *([torch.arange(len(codes))] if plan.settings.refit else [])]:
        part = samples.take(plan.usable(rows, codes))
        try:
            plan.settings.sampler(part.labels, part.groups)
        except ValueError as error:
            reason = re.sub(
                r"^\w+", lambda word: flag(word[0]) if word[0] in OPTIONS else word[0], str(error)
            )
            raise UserError(f"in the part of the data that is trained on, {reason}") from error
        small |= set(samples.take(rows).labels) - set(part.labels)
    if small:
        least, names = plan.settings.least_class_size(), some_of([repr(label) for label in sorted(small)])
        warnings.warn(
            f"not trained on, as this method takes {least} samples of a class: {names}", stacklevel=1
        )
