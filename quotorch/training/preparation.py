"""The model, features and hold-out of a job, and the settings that depend on them."""

import dataclasses
import warnings

import torch
from torch import Tensor
from torch.nn.functional import normalize

from quotorch.training import defaults
from quotorch.training.backbones import build_backbone
from quotorch.training.data import Samples
from quotorch.training.data.samples import some_of
from quotorch.training.features import features_of
from quotorch.training.fitting import Task
from quotorch.training.groups import in_groups
from quotorch.training.holdout import Holdout, hold_out, without_lone_samples
from quotorch.training.machine import Machine
from quotorch.training.methods import build_sampler, suitable_boundary, usable_rows
from quotorch.training.model import Architecture, Backbone, Embedder
from quotorch.training.scoring import retrieval_scores
from quotorch.training.settings import Settings

_WORTH_MIRRORING = 0.01  # of MAP@R


def trainable(samples: Samples, s: Settings) -> Samples:
    """In their groups if the settings say so, and without the classes that teach nothing."""
    return without_lone_samples(
        in_groups(samples) if s.grouped else dataclasses.replace(samples, groups=None)
    )


def divide(s: Settings, samples: Samples, width: int) -> tuple[Settings, Holdout]:
    """The hold-out, and the settings that follow from it and the features' width."""
    codes = samples.codes()
    holdout = hold_out(codes, s.validation, s.seed, samples.groups)
    return defaults.fitted(s, codes[holdout.training].unique(return_counts=True)[1], width), holdout


def check_batches(s: Settings, samples: Samples, holdout: Holdout) -> None:
    """Refuse batches that the data can't fill."""
    codes, small = samples.codes(), set()
    for rows in [holdout.training, *([torch.arange(len(codes))] if s.refit else [])]:
        part = samples.take(usable_rows(s, codes, rows))
        build_sampler(s, part.labels, part.groups)
        small |= set(samples.take(rows).labels) - set(part.labels)
    if small:
        least, names = defaults.least_class_size(s), some_of([repr(label) for label in sorted(small)])
        warnings.warn(
            f"not trained on, as this method takes {least} samples of a class: {names}", stacklevel=1
        )


def plan(s: Settings, samples: Samples, machine: Machine) -> tuple[Settings, Embedder, Holdout]:
    """All that is quick, so that every refusal comes before the features, which take the time."""
    torch.manual_seed(s.seed)
    backbone, features = None, samples.features
    if features is None:
        network, preprocessing = build_backbone(s.backbone, pretrained=s.pretrained, size=s.image_size)
        backbone = Backbone(network, preprocessing, pretrained=s.pretrained)
        s = dataclasses.replace(s, image_size=preprocessing.size)
    width = features.shape[1] if features is not None else backbone.width()  # type: ignore[union-attr]
    s, holdout = divide(s, samples, width)
    check_batches(s, samples, holdout)
    architecture = Architecture(
        s.backbone, bool(s.pretrained), width, s.dim, s.head, s.metric, s.network == "relation"
    )
    model = Embedder(architecture, backbone).to(machine.device)
    return s, model, holdout


def prepare(s: Settings, model: Embedder, holdout: Holdout, samples: Samples, machine: Machine) -> Task:
    """Compute the features, start the head, and settle the settings that depend on them."""
    features, backbone, codes = samples.features, model.backbone, samples.codes()
    if backbone is not None:
        backbone.precision = machine.precision
        features = features_of(backbone, samples.names, machine)
        if s.mirror is None and not s.finetune:
            held = holdout.validation
            s = dataclasses.replace(
                s, mirror=_mirror_helps(backbone, samples.take(held), features[held], machine)
            )
        backbone.preprocessing = dataclasses.replace(backbone.preprocessing, mirror=bool(s.mirror))
        if s.mirror:
            features = features_of(backbone, samples.names, machine)
    assert features is not None
    task = Task(s, samples, codes, features, model, machine)
    task.start(holdout.training)
    if s.method == "two-stream" and s.boundary is None:
        rows = holdout.training
        with torch.no_grad():
            start = model.head(
                (features[rows] - features[rows].mean(0)).to(machine.device) + model.head.center
            )
        task.settings = dataclasses.replace(s, boundary=suitable_boundary(start.cpu(), codes[rows]))
    return task


def _mirror_helps(backbone: Backbone, held: Samples, features: Tensor, machine: Machine) -> bool:
    """It helps with most photos, and harms where left and right differ. It must repay its doubled time."""
    backbone.preprocessing = dataclasses.replace(backbone.preprocessing, mirror=True)
    both = features_of(backbone, held.names, machine)
    without, with_it = (retrieval_scores(normalize(one), held.labels)["map_at_r"] for one in (features, both))
    return with_it > without + _WORTH_MIRRORING
