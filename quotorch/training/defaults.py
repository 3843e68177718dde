"""The settings that a user leaves out. All were chosen on held-out parts of training sets."""

import dataclasses
import math
from typing import Any

from torch import Tensor

from quotorch._errors import UserError
from quotorch.training.backbones import DINO, SCRATCH
from quotorch.training.settings import LOSSES, OPTIONS, Settings, flag

_RATES = {"adam": 1e-3, "rmsprop": 5e-4, "sgd": 0.03}
_MARGINS = {"triplet": 0.5, "spanning-tree": 0.2}
_CENTER_MARGIN = 0.64  # of squared distance: at a width of 64 it is the paper's 0.01
_RELATION_MARGIN = 0.3
_FROZEN_STEPS = 600


def completed(given: Settings, *, images: bool) -> Settings:
    """With the defaults that need no look at the data. An option that would have no effect is refused."""
    s = _filled(
        given, head="stiefel", method="batch", optimizer="adam", weight_decay=0.0, validation=0.2, seed=0
    )
    if s.grouped:
        s = _filled(s, consistency=0.01)
        if s.consistency == 0:
            raise UserError("--grouped has no effect at --consistency 0: give a weight above 0")
    if images:
        s = dataclasses.replace(s, backbone=s.backbone or DINO)
        s = _filled(s, pretrained=s.backbone != SCRATCH)
        s = _filled(s, finetune=not s.pretrained)
    elif s.backbone:
        raise UserError("--backbone has no effect on features: drop it, or give images")
    scratch = s.finetune and not s.pretrained
    s = _filled(
        s, loss=LOSSES[s.method][0], lr=_RATES[s.optimizer] * (3 if scratch else 1), network="prototypical"
    )
    if s.backbone == SCRATCH and s.pretrained:
        raise UserError(f"{SCRATCH} has no published weights: drop --pretrained")
    if s.loss not in LOSSES[s.method]:
        raise UserError(
            f"--method {s.method} takes no --loss {s.loss}: choose {' or '.join(LOSSES[s.method][:4])}"
        )
    if s.validation > 0.5:
        raise UserError(f"--validation is {s.validation}: give a share from 0 to 0.5")
    if (s.boundary or 0) >= 2:
        raise UserError(
            f"--boundary is {s.boundary}, but embeddings of length one are never 2 apart: lower it"
        )
    for name in given.as_dict():
        if not OPTIONS[name].applies(s):
            raise UserError(f"{flag(name)} has no effect here: it needs {OPTIONS[name].needs}")
    return _filled(
        s,
        augment="photo",
        metric="preconditioned",
        margin=_MARGINS.get(s.loss),
        mining="semihard",
        temperature=0.2,
        backbone_lr=s.lr / 100 if s.pretrained else s.lr,
        refit=True,
        consistency_form="matrix",
        groups=2,
        terms="both",
        positives="tree",
        shots=1,
    )


def fitted(s: Settings, sizes: Tensor, features: int) -> Settings:
    """With the defaults that depend on the training classes' sizes and on the features' width."""
    s = _filled(s, dim=min(64, features))
    if s.dim > features:
        raise UserError(f"--dim is {s.dim}, but there are only {features} features to embed: lower it")
    typical = int(sizes.median())
    if s.method == "episodic":
        s = _filled(s, margin=_RELATION_MARGIN if s.network == "relation" else _CENTER_MARGIN / s.dim)
        s = _filled(s, queries=max(1, min(5, typical - s.shots)))
    elif s.method == "two-stream":
        s = _filled(s, samples_per_class=max(2, min(5, typical, int(sizes.sum()) // 4)))
    elif s.grouped:
        s = _filled(s, samples_per_class=max(2, min(10, typical // s.groups)))
    else:
        usual = max(2, min(4, typical // s.groups)) if s.consistency else 4 if s.finetune else 8
        s = _filled(s, samples_per_class=usual)
    usable = sizes[sizes >= least_class_size(s)] if typical >= least_class_size(s) else sizes
    classes, samples = len(usable), int(usable.sum())
    most = min(12, samples // (2 * s.samples_per_class)) if s.method == "two-stream" else 16
    s = _filled(s, ways=max(2, min(20, classes)), classes_per_batch=max(2, min(most, classes)))
    if s.finetune:
        return _filled(s, epochs=10 if s.pretrained else 30)
    return _filled(s, epochs=min(100, max(10, math.ceil(_FROZEN_STEPS * batch_size(s) / samples))))


def least_class_size(s: Settings) -> int:
    if s.method == "episodic":
        return s.shots + s.queries
    if s.grouped:
        return 1
    return s.samples_per_class * (s.groups or 1) if s.consistency or s.method == "two-stream" else 1


def batch_size(s: Settings) -> int:
    if s.method == "episodic":
        return s.ways * (s.shots + s.queries)
    return s.classes_per_batch * s.samples_per_class * (s.groups or 1)


def _filled(s: Settings, **defaults: Any) -> Settings:
    empty = {name: value for name, value in defaults.items() if getattr(s, name) is None}
    return dataclasses.replace(
        s, **{name: value for name, value in empty.items() if OPTIONS[name].applies(s)}
    )
