"""Each method is a sampler, and a criterion that knows how that sampler lays out a batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quotorch import losses, samplers
from quotorch._errors import UserError
from quotorch.samplers._base import SeededSampler
from quotorch.training.defaults import batch_size, least_class_size
from quotorch.training.groups import ReadyGroupsSampler
from quotorch.training.loop import Loss
from quotorch.training.model import Embedder
from quotorch.training.settings import Settings

_CENTER_SAMPLES = 20
_SHOWN_CLASSES = 100
_BOUNDARY_SHARE = 0.6  # the best of 0.4 to 0.9 on held-out classes


def usable_rows(s: Settings, codes: Tensor, rows: Tensor) -> Tensor:
    """Without the classes that are too small for the method. If most are, the sampler refuses them."""
    sizes, least = codes[rows].bincount(), least_class_size(s)
    return rows[sizes[codes[rows]] >= least] if sizes[sizes > 0].median() >= least else rows


def build_sampler(s: Settings, labels: Sequence[str], groups: Sequence[str] | None) -> SeededSampler:
    shape: dict[str, Any] = {
        "classes_per_batch": s.classes_per_batch,
        "samples_per_class": s.samples_per_class,
    }
    try:
        if s.method == "episodic":
            episodes = math.ceil(len(labels) / batch_size(s))
            return samplers.EpisodeSampler(
                labels, ways=s.ways, shots=s.shots, queries=s.queries, episodes=episodes, seed=s.seed
            )
        if s.method == "two-stream":
            return samplers.TwoStreamSampler(labels, **shape, seed=s.seed)
        if groups is not None:
            return ReadyGroupsSampler(labels, groups, groups=s.groups, **shape, seed=s.seed)
        if s.consistency:
            return samplers.MatchedGroupsSampler(labels, groups=s.groups, **shape, seed=s.seed)
        return samplers.ClassBalancedSampler(labels, **shape, allow_small=True, seed=s.seed)
    except ValueError as error:
        raise UserError(f"in the part of the data that is trained on, {error}") from error


class Criterion(nn.Module):
    """Called as ``criterion(embeddings, labels)``."""

    def before_step(self, progress: float, codes: Tensor, embed: Callable[[Tensor], Tensor]) -> None:
        """``codes`` are the training labels, and ``embed`` takes positions in them."""

    def class_weights(self) -> Tensor | None:
        """ω of the first classes, if the loss has begun to weigh them."""
        return None


def build_criterion(s: Settings, model: Embedder, custom: Loss | None) -> Criterion:
    if s.method == "episodic":
        return Episodes(s, model.comparer)
    return _TwoStreams(s) if s.method == "two-stream" else _Batch(s, custom)


class _Batch(Criterion):
    def __init__(self, s: Settings, custom: Loss | None) -> None:
        super().__init__()
        self.settings = s
        self.metric = losses.GatheredLoss(_metric_loss(s) if custom is None else custom)
        self.consistency = losses.GraphConsistencyLoss(form=s.consistency_form) if s.consistency else None

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        s, loss = self.settings, self.metric(embeddings, labels)
        if self.consistency is None:
            return loss
        groups = embeddings.unflatten(0, (s.groups, -1))
        return loss + s.consistency * self.consistency(groups, labels[: groups.shape[1]])


def _metric_loss(s: Settings) -> Loss:
    if s.loss == "nca":
        return losses.NCALoss(temperature=s.temperature)
    if s.loss == "triplet":
        return losses.TripletLoss(margin=s.margin, mining=s.mining)
    if s.loss == "npair":  # between unit vectors, −d² = 2aᵀb − 2
        return lambda embeddings, labels: losses.NPairLoss()(
            embeddings * math.sqrt(2 / s.temperature), labels
        )
    return losses.BinomialDevianceLoss()


class _TwoStreams(Criterion):
    def __init__(self, s: Settings) -> None:
        super().__init__()
        graph = {} if s.terms == "shuffled" else {"positives": s.positives}
        self.loss = losses.GatheredLoss(
            losses.SpanningTreeLoss(boundary=s.boundary, margin=s.margin, terms=s.terms, **graph)
        )

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        (neat, shuffled), (neat_labels, shuffled_labels) = embeddings.chunk(2), labels.chunk(2)
        return self.loss(neat, neat_labels, shuffled, shuffled_labels)


def suitable_boundary(embeddings: Tensor, codes: Tensor) -> float:
    """A fixed share of the median distance between samples of different classes."""
    order = codes.argsort(stable=True)
    across = order.roll(len(order) // 2)
    between = (embeddings[order] - embeddings[across]).norm(dim=1)[codes[order] != codes[across]]
    return max(round(_BOUNDARY_SHARE * float(between.median()), 2), 0.1)


class Episodes(Criterion):
    def __init__(self, s: Settings, network: Any) -> None:
        super().__init__()
        self.settings = s
        self.network = network
        self.margin_loss: Any = None
        if s.loss == "lmnc":
            self.margin_loss = losses.LMNCLoss(margin=s.margin)
        elif s.loss == "wlmnc":
            self.margin_loss = losses.WLMNCLoss(margin=s.margin, distance=network.pairwise)
        elif s.network == "prototypical":
            network.temperature = s.temperature / s.dim  # its distance is divided by the width

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        s = self.settings
        support, queries = embeddings.unflatten(0, (s.ways, -1)).split([s.shots, s.queries], 1)
        ways = torch.arange(s.ways)
        distances = self.network.distances(
            support.flatten(0, 1), ways.repeat_interleave(s.shots), queries.flatten(0, 1)
        )
        targets = ways.repeat_interleave(s.queries).to(labels.device)
        if s.loss == "baseline":
            return self.network.baseline_loss(distances, targets)
        classes = [labels[:: s.shots + s.queries]] if s.loss == "wlmnc" else []
        return self.margin_loss(distances, targets, *classes)

    def before_step(self, progress: float, codes: Tensor, embed: Callable[[Tensor], Tensor]) -> None:
        if self.settings.loss != "wlmnc":
            return
        if progress >= 0.5:  # converged or not: the budget is fixed
            self.margin_loss.switch()
        if self.margin_loss.refresh_due:
            order = torch.randperm(len(codes), generator=torch.Generator().manual_seed(self.settings.seed))
            order = order[codes[order].argsort(stable=True)]
            place = torch.arange(len(codes)) - torch.searchsorted(codes[order], codes[order])
            chosen = order[place < _CENTER_SAMPLES]
            self.margin_loss.refresh(embed(chosen), codes[chosen])

    def class_weights(self) -> Tensor | None:
        if self.settings.loss != "wlmnc" or not len(self.margin_loss.centers):
            return None
        return self.margin_loss.weights(self.margin_loss._centers.classes[:_SHOWN_CLASSES]).cpu()
