"""Two streams of samples: a neat one, class by class, and a shuffled one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import quotorch as qt
from quotorch._util.errors import UserError
from quotorch.training.methods import base
from quotorch.training.options import AUTO, Needs, option

if TYPE_CHECKING:
    from torch import Tensor

    from quotorch.samplers._base import SeededSampler

_TOPIC = "Options of --method two-stream"
_BOUNDARY_SHARE = 0.6  # of the median distance between classes: the best of 0.4 to 0.9 on held-out classes


class TwoStream(base.StepwiseMethod):
    name = "two-stream"
    summary = "pairs a batch that is sorted by class with a shuffled one"
    losses = ("spanning-tree",)

    margin: float = base.margin_option(default=0.2)
    classes_per_batch: int = base.classes_option(shown="up to 12")
    samples_per_class: int = base.samples_option(shown="up to 5")
    boundary: float = option(
        _TOPIC,
        "Samples of one class are pulled nearer than this distance, and others are pushed beyond it.",
        default=AUTO,
        shown=f"{_BOUNDARY_SHARE} of the median distance between classes at the start",
        above=0,
    )
    terms: Literal["both", "graph", "shuffled"] = option(
        _TOPIC,
        "Which terms the loss has: the graph term within the sorted batch, the term between the two "
        "batches, or both.",
        default="both",
    )
    positives: Literal["tree", "all"] = option(
        _TOPIC,
        "Which pairs of a class the graph term pulls together: those of its minimum spanning tree, or all.",
        default="tree",
        needs=Needs("--method two-stream with its graph term", lambda s: s.terms != "shuffled"),
    )

    def check(self) -> None:
        if self.boundary != AUTO and self.boundary >= 2:
            raise UserError(
                f"--boundary is {self.boundary}, but embeddings of length one are never 2 apart: lower it"
            )

    def sized(self, class_sizes: Tensor) -> TwoStream:
        usual = min(5, int(class_sizes.median()), int(class_sizes.sum()) // 4)
        settings = self.filled(samples_per_class=max(2, usual))
        usable = settings.usable_sizes(class_sizes)
        classes = min(12, len(usable), int(usable.sum()) // (2 * settings.samples_per_class))
        return settings.filled(classes_per_batch=max(2, classes))

    def least_class_size(self) -> int:
        return self.samples_per_class

    def batch_size(self) -> int:
        return self.classes_per_batch * self.samples_per_class

    def samples_a_step(self) -> int:
        return 2 * self.batch_size()

    def choices(self, start: Callable[[], Tensor], codes: Tensor) -> dict[str, Any]:
        if self.boundary != AUTO:
            return {}
        embeddings, order = start(), codes.argsort(stable=True)
        across = order.roll(len(order) // 2)
        between = (embeddings[order] - embeddings[across]).norm(dim=1)[codes[order] != codes[across]]
        return {"boundary": max(round(_BOUNDARY_SHARE * float(between.median()), 2), 0.1)}

    def sampler(self, labels: Sequence[str], groups: Sequence[str] | None) -> SeededSampler:
        return qt.samplers.TwoStreamSampler(
            labels,
            classes_per_batch=self.classes_per_batch,
            samples_per_class=self.samples_per_class,
            seed=self.seed,
        )

    def criterion(self, comparer: Any, custom: base.Loss | None) -> base.Criterion:
        return _Criterion(self)


class _Criterion(base.Criterion):
    def __init__(self, settings: TwoStream) -> None:
        options = settings.model_dump(include={"boundary", "margin", "terms", "positives"}, exclude_none=True)
        self.loss = qt.losses.GatheredLoss(qt.losses.SpanningTreeLoss(**options))

    def __call__(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        (neat, shuffled), (neat_labels, shuffled_labels) = embeddings.chunk(2), labels.chunk(2)
        return self.loss(neat, neat_labels, shuffled, shuffled_labels)
