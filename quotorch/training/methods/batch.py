"""Batches of several samples from each of several classes, with graph consistency if it is asked for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import quotorch as qt
from quotorch._util.errors import UserError
from quotorch.training.methods import base
from quotorch.training.options import LEARNING, Needs, needs_choice, option

if TYPE_CHECKING:
    from torch import Tensor

    from quotorch.data import Samples
    from quotorch.samplers._base import SeededSampler

_TOPIC = "Graph consistency, an added loss for --method batch"
_CONSISTENCY = Needs("--consistency", lambda s: s.consistency)


class Batch(base.StepwiseMethod):
    name = "batch"
    summary = "compares all the samples of a batch"
    losses = ("nca", "triplet", "npair", "binomial", base.CUSTOM)

    margin: float = base.margin_option(default=0.5, needs=needs_choice("loss", "triplet"))
    mining: Literal["semihard", "semihard-all", "hard", "all"] = option(
        LEARNING,
        "How negatives are chosen for the triplet loss.",
        default="semihard",
        needs=needs_choice("loss", "triplet"),
    )
    temperature: float = base.temperature_option(needs=needs_choice("loss", "nca", "npair"))
    classes_per_batch: int = base.classes_option(shown="up to 16")
    samples_per_class: int = base.samples_option(shown="8, or 4 with --finetune")
    consistency: float = option(
        _TOPIC,
        "The weight of a loss that asks groups of samples from the same classes to be laid out alike.",
        default=lambda s: 0.01 if s.grouped else None,
        shown="0, or 0.01 with --grouped",
        least=0,
    )
    consistency_form: Literal["matrix", "edges", "propagated"] = option(
        _TOPIC,
        "What is compared between the groups: their matrices of similarities, each similarity by itself, or "
        "the embeddings multiplied by those matrices.",
        default="matrix",
        needs=_CONSISTENCY,
    )
    groups: int = option(_TOPIC, "How many groups a batch has.", default=2, needs=_CONSISTENCY, least=2)
    grouped: bool = option(
        _TOPIC,
        "Take the groups from the data: the folders above the class folders, or an .npz's array `groups`.",
        shown="no, they are drawn at random",
    )

    def check(self) -> None:
        if self.grouped and self.consistency == 0:
            raise UserError("--grouped has no effect at --consistency 0: give a weight above 0")

    def arranged(self, samples: Samples) -> Samples:
        from quotorch.data.groups import in_groups

        return in_groups(samples) if self.grouped else super().arranged(samples)

    def sized(self, class_sizes: Tensor) -> Batch:
        if self.consistency:
            usual = max(2, min(10 if self.grouped else 4, int(class_sizes.median()) // self.groups))
        else:
            usual = 4 if self.finetune else 8
        settings = self.filled(samples_per_class=usual)
        return settings.filled(classes_per_batch=max(2, min(16, len(settings.usable_sizes(class_sizes)))))

    def least_class_size(self) -> int:
        return self.samples_per_class * self.groups if self.consistency and not self.grouped else 1

    def batch_size(self) -> int:
        return self.classes_per_batch * self.samples_per_class * (self.groups or 1)

    def sampler(self, labels: Sequence[str], groups: Sequence[str] | None) -> SeededSampler:
        from quotorch.samplers._ready_groups import ReadyGroupsSampler

        shape: dict[str, Any] = self.model_dump(include={"classes_per_batch", "samples_per_class", "seed"})
        if groups is not None:
            return ReadyGroupsSampler(labels, groups, groups=self.groups, **shape)
        if self.consistency:
            return qt.samplers.MatchedGroupsSampler(labels, groups=self.groups, **shape)
        return qt.samplers.ClassBalancedSampler(labels, allow_small=True, **shape)

    def criterion(self, comparer: Any, custom: base.Loss | None) -> base.Criterion:
        return _Criterion(self, self._named_loss() if custom is None else custom)

    def _named_loss(self) -> base.Loss:
        if self.loss == "nca":
            return qt.losses.NCALoss(temperature=self.temperature)
        if self.loss == "triplet":
            return qt.losses.TripletLoss(margin=self.margin, mining=self.mining)
        if self.loss == "npair":
            scale = math.sqrt(2 / self.temperature)  # between unit vectors, −d² = 2aᵀb − 2
            return lambda embeddings, labels: qt.losses.NPairLoss()(embeddings * scale, labels)
        return qt.losses.BinomialDevianceLoss()


class _Criterion(base.Criterion):
    def __init__(self, settings: Batch, loss: base.Loss) -> None:
        self.settings = settings
        self.metric = qt.losses.GatheredLoss(loss)
        if settings.consistency:
            self.consistency = qt.losses.GraphConsistencyLoss(form=settings.consistency_form)

    def __call__(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        loss = self.metric(embeddings, labels)
        if not self.settings.consistency:
            return loss
        groups = embeddings.unflatten(0, (self.settings.groups, -1))
        return loss + self.settings.consistency * self.consistency(groups, labels[: groups.shape[1]])
