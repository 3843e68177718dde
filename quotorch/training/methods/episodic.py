"""Few-shot episodes: a few examples of each class are the support by which queries are classified."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import quotorch as qt
from quotorch.training.methods import base
from quotorch.training.options import Needs, needs_choice, option

if TYPE_CHECKING:
    from torch import Tensor

    from quotorch.samplers._base import SeededSampler

_TOPIC = "Options of --method episodic"
_CENTER_MARGIN = 0.64  # of squared distance, divided by the width: at 64 that is the paper's 0.01
_RELATION_MARGIN = 0.3
_CENTER_SAMPLES = 20  # of each class, from which WLMNC finds its centre
_SHOWN_CLASSES = 100


class Episodic(base.StepwiseMethod):
    name = "episodic"
    summary = "practises classifying from a few examples"
    losses = ("wlmnc", "lmnc", "baseline")
    judged_by = "accuracy"

    network: Literal["prototypical", "relation"] = option(
        _TOPIC,
        "How a query is compared with a class: by its distance to the class's mean, or by a learned network.",
        default="prototypical",
    )
    margin: float = base.margin_option(
        shown=f"{_CENTER_MARGIN} divided by --dim ({_RELATION_MARGIN} with --network relation)",
        needs=needs_choice("loss", "lmnc", "wlmnc"),
    )
    temperature: float = base.temperature_option(
        needs=Needs(
            "--loss baseline with --network prototypical",
            lambda s: (s.loss, s.network) == ("baseline", "prototypical"),
        )
    )
    ways: int = option(_TOPIC, "How many classes an episode has.", shown="up to 20", least=2)
    shots: int = option(
        _TOPIC, "How many labelled examples of each class an episode gives.", default=1, least=1
    )
    queries: int = option(
        _TOPIC, "How many samples of each class an episode classifies.", shown="up to 5", least=1
    )

    def sized(self, class_sizes: Tensor) -> Episodic:
        settings = self.filled(
            margin=_RELATION_MARGIN if self.learns_distance() else _CENTER_MARGIN / self.dim,
            queries=max(1, min(5, int(class_sizes.median()) - self.shots)),
        )
        return settings.filled(ways=max(2, min(20, len(settings.usable_sizes(class_sizes)))))

    def least_class_size(self) -> int:
        return self.shots + self.queries

    def batch_size(self) -> int:
        return self.ways * (self.shots + self.queries)

    def learns_distance(self) -> bool:
        return self.network == "relation"

    def episodes_to_score(self, codes: Tensor) -> dict[str, int]:
        """As hard as the held-out data allows, up to 20 ways."""
        sizes = codes.unique(return_counts=True)[1]
        shots = min(self.shots, int(sizes.min()) - 1)
        queries = min(5, int(sizes.min()) - shots)
        return {"ways": min(20, len(sizes)), "shots": shots, "queries": queries, "episodes": 300}

    def sampler(self, labels: Sequence[str], groups: Sequence[str] | None) -> SeededSampler:
        episodes = math.ceil(len(labels) / self.batch_size())
        return qt.samplers.EpisodeSampler(
            labels, ways=self.ways, shots=self.shots, queries=self.queries, episodes=episodes, seed=self.seed
        )

    def criterion(self, comparer: Any, custom: base.Loss | None) -> base.Criterion:
        return _Criterion(self, comparer)


class _Criterion(base.Criterion):
    def __init__(self, settings: Episodic, network: Any) -> None:
        self.settings = settings
        self.network = network
        self.margin_loss: Any = None
        if settings.loss == "lmnc":
            self.margin_loss = qt.losses.LMNCLoss(margin=settings.margin)
        elif settings.loss == "wlmnc":
            self.margin_loss = qt.losses.WLMNCLoss(margin=settings.margin, distance=network.pairwise)
        elif not settings.learns_distance():
            network.temperature = settings.temperature / settings.dim  # its distance is divided by the width

    def __call__(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        import torch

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
        import torch

        if self.settings.loss != "wlmnc":
            return
        if progress >= 0.5:  # whether or not LMNC has converged, because the number of epochs is fixed
            self.margin_loss.switch()
        if self.margin_loss.refresh_due:
            order = torch.randperm(len(codes), generator=torch.Generator().manual_seed(self.settings.seed))
            order = order[codes[order].argsort(stable=True)]
            place_in_class = torch.arange(len(codes)) - torch.searchsorted(codes[order], codes[order])
            chosen = order[place_in_class < _CENTER_SAMPLES]
            self.margin_loss.refresh(embed(chosen), codes[chosen])

    def awaits_switch(self) -> bool:
        return self.settings.loss == "wlmnc" and not len(self.margin_loss.centers)

    def class_weights(self) -> Tensor | None:
        if self.settings.loss != "wlmnc" or self.awaits_switch():
            return None
        return self.margin_loss.weights(self.margin_loss._centers.classes[:_SHOWN_CLASSES]).cpu()
