"""From settings and data to a plan: all that can be decided, and refused, before any feature is computed."""

import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch._util.magnitudes import check_magnitudes
from quotorch._util.old_formats import old_split
from quotorch.data import Samples
from quotorch.data.holdout import Holdout, without_lone_samples
from quotorch.data.samples import some_of
from quotorch.evaluation._retrieval import as_they_are, baseline, score_queries
from quotorch.metric.copies import first_of
from quotorch.metric.selection import FEW_COLUMNS
from quotorch.metric.splits import groups_of, some_rows, split
from quotorch.models.backbones import backbone_shape
from quotorch.models.embedder import Architecture
from quotorch.models.names import DINO, MINILM, SCRATCH
from quotorch.models.text import text_width
from quotorch.runs.formats import Description
from quotorch.training.methods.base import Method, StepwiseMethod
from quotorch.training.options import flag, option_of
from quotorch.training.settings import OPTIONS, Settings, named

_MANY_CLASSES = 25  # with so many, training in batches holds out whole classes by default
_SCORED_ROWS = 2000
_FROZEN_STEPS = 600  # about how many steps a head needs on fixed features


@dataclass(frozen=True)
class Plan:
    settings: Method  # with every default filled in, or "auto" where only the features can decide
    samples: Samples  # those that are trained on or held out
    holdout: Holdout
    groups: Tensor  # a number for each sample, which it shares with its copies and with its group
    architecture: Architecture
    earlier: Description | None = None  # of the run that is resumed, whose backbone it keeps

    def usable(self, rows: Tensor, codes: Tensor) -> Tensor:
        """These rows without the classes that are too small for the method."""
        sizes = codes[rows].bincount()
        return rows[torch.isin(sizes[codes[rows]], in_batches(self.settings).usable_sizes(sizes[sizes > 0]))]


def in_batches(settings: Method) -> StepwiseMethod:
    """The same settings, for code that only training in batches reaches."""
    assert isinstance(settings, StepwiseMethod)
    return settings


def make_plan(
    read: Samples,
    given: Settings,
    *,
    earlier: Description | None = None,
    check_size: Callable[[Plan], None] | None = None,
) -> Plan:
    """`check_size` may refuse the plan before its batches are tried, as a server does with a large job."""
    settings = _completed(given, read.kind)
    samples = without_lone_samples(settings.arranged(read))
    if samples.is_text:
        width = text_width(settings.text_model)
    elif samples.features is None:
        width, preprocessing = backbone_shape(settings.backbone, settings.image_size)
        width = width if earlier is None else earlier.architecture.features
        settings = settings.filled(image_size=preprocessing.size)
    else:
        if not settings.keep_extremes and read.features is not None:
            check_magnitudes(read.features, names=read.columns.features if read.columns else ())
        width = samples.features.shape[1]
    codes = samples.codes()
    groups = _groups(samples, codes, samples.features)
    holdout = _held_out(settings, samples, codes, groups)
    constant = _has_constant(settings, samples, holdout.training, earlier)
    s = _sized(settings, codes[holdout.training].unique(return_counts=True)[1], width, constant)
    architecture = Architecture(
        s.backbone,
        bool(s.pretrained),
        width,
        s.dim,
        s.head or "plain",
        s.metric,
        s.learns_distance(),
        constant,
    )
    plan = Plan(s, samples, holdout, groups, architecture, earlier)
    if check_size is not None:
        check_size(plan)
    if s.stepwise:
        _check_batches(plan, codes)
    return plan


def with_near_copies(plan: Plan, features: Tensor) -> Plan:
    """The plan of texts or images, with its data divided again now that their features show near copies."""
    codes = plan.samples.codes()
    groups = _groups(plan.samples, codes, features)
    plan = replace(plan, groups=groups, holdout=_held_out(plan.settings, plan.samples, codes, groups))
    if plan.settings.stepwise:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the first plan has named the small classes
            _check_batches(plan, codes)
    return plan


def _groups(samples: Samples, codes: Tensor, features: Tensor | None) -> Tensor:
    given = samples.group_numbers()
    if features is not None and samples.split_version > 1:
        return groups_of(features, codes, given)
    return torch.arange(len(codes)) if given is None else first_of(given)


def _has_constant(s: Method, samples: Samples, rows: Tensor, earlier: Description | None) -> bool:
    """Whether the head starts with a constant coordinate. The learner then tries it with and without."""
    x, codes = samples.features, samples.codes()
    if earlier is not None and s.stepwise:
        return earlier.architecture.constant
    if x is None or x.shape[1] >= FEW_COLUMNS:
        return False
    if not s.stepwise:
        return True
    rows = some_rows(codes, rows, _SCORED_ROWS, s.seed)
    centred = x[rows] - x[rows].mean(0)
    return baseline(lambda scale: score_queries(scale(centred), codes[rows], 1))[0] is as_they_are


def _completed(given: Settings, kind: str) -> Method:
    """Fill in the defaults that need no look at the data, and refuse options that would have no effect."""
    if given.backbone and kind != "images":
        remedy = "give --text-model instead" if kind == "text" else "drop it, or give images"
        raise UserError(f"--backbone has no effect on {kind}: {remedy}")
    if given.text_model and kind != "text":
        raise UserError(f"--text-model has no effect on {kind}: drop it, or give --text-column")
    settings = given.for_method()
    networks = {
        "images": {"backbone": given.backbone or DINO},
        "text": {"text_model": given.text_model or MINILM},
    }
    settings = settings.model_copy(update=networks.get(kind)).filled(loss=next(iter(settings.losses), None))
    for name, field in type(settings).model_fields.items():
        option = option_of(field)
        if getattr(settings, name) is None and option.applies(settings):
            settings = settings.filled(
                **{name: option.default(settings) if callable(option.default) else option.default}
            )
    if settings.backbone == SCRATCH and settings.pretrained:
        raise UserError(f"{SCRATCH} has no published weights: drop --pretrained")
    if settings.losses and settings.loss not in settings.losses:
        choices = " or ".join(named(settings.losses))
        raise UserError(f"--method {settings.method} takes no --loss {settings.loss}: choose {choices}")
    settings.check()
    for name in given.as_dict():
        option = OPTIONS[name]
        if not option.applies(settings):
            needs = option.needs.words if option.needs else f"another --method than {settings.method}"
            raise UserError(f"{flag(name)} has no effect here: it needs {needs}")
    return settings


def _held_out(s: Method, samples: Samples, codes: Tensor, groups: Tensor) -> Holdout:
    if s.validation and s.unseen_classes and len(codes.unique()) < 4:
        raise UserError("--unseen-classes needs four classes or more, to train on two and hold out two")
    rows, kept = torch.arange(len(codes)), None
    if not s.validation:
        return Holdout("nothing", rows, rows)
    by_classes = (
        s.stepwise and int(codes.max()) + 1 >= _MANY_CLASSES if s.unseen_classes is None else s.unseen_classes
    )
    if samples.groups is not None:  # every group keeps a sample of every class
        last = {cell: row for row, cell in enumerate(zip(samples.groups, codes.tolist(), strict=True))}
        kept = torch.isin(rows, torch.tensor([*last.values()]))
    if s.stepwise and samples.split_version == 1:
        return Holdout(*old_split(codes, s.validation, s.seed, kept, by_classes=by_classes))
    parts = split(codes, rows, s.validation, by_classes=by_classes, seed=s.seed, kept=kept, groups=groups)
    if parts is None and s.group_column:
        raise UserError(
            f"there are too few groups in {s.group_column!r} to hold some out, which takes three that span "
            "the classes, or four within each of two classes: add groups, or pass --validation 0"
        )
    if parts is None:
        raise UserError(
            "there is too little data to hold some out, which takes four classes, or two classes of four "
            "samples: add samples, or pass --validation 0"
        )
    return Holdout("classes" if parts.by_classes else "samples", parts.fitted, parts.scored)


def _sized(settings: Method, class_sizes: Tensor, width: int, constant: bool) -> Method:
    """Fill in the defaults that depend on the training classes and on the features' width."""
    s = settings.filled(dim=min(64, width + constant))
    if s.dim > width + constant:
        raise UserError(f"--dim is {s.dim}, but there are only {width} features to embed: lower it")
    if not isinstance(s, StepwiseMethod):
        return s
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
            in_batches(plan.settings).sampler(part.labels, part.groups)
        except ValueError as error:
            reason = re.sub(
                r"^\w+", lambda word: flag(word[0]) if word[0] in OPTIONS else word[0], str(error)
            )
            raise UserError(f"in the part of the data that is trained on, {reason}") from error
        small |= set(samples.take(rows).labels) - set(part.labels)
    if small:
        least, names = (
            in_batches(plan.settings).least_class_size(),
            some_of([repr(label) for label in sorted(small)]),
        )
        warnings.warn(
            f"not trained on, as this method takes {least} samples of a class: {names}", stacklevel=1
        )
