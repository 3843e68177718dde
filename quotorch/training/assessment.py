"""A model's scores on the held-out data, and an honest answer to whether training helped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quotorch.evaluation._gain import gain_interval
from quotorch.evaluation._retrieval import as_they_are, baseline
from quotorch.metric.splits import MOST_SCORED, paired_classes, some_rows, split
from quotorch.runs.calibration import Calibration
from quotorch.runs.formats import Part, Pick, Summary
from quotorch.training.task import Task

# Places among the held-out rows that searched each other, and the average precision of each as a query.
Precisions = tuple[Tensor, Tensor]
_NOTICEABLE = 0.001  # the smallest gain that the tables show


@dataclass(frozen=True)
class Outcome:
    summary: Summary
    embeddings: Tensor  # of the held-out rows, before any refit
    class_weights: Tensor | None = None
    calibration: Calibration | None = None


class CrossedHalves:
    """Scores the picking of a best epoch without its luck.

    Each half of the held-out rows picks its own best epoch, and the other half alone scores that one.
    """

    def __init__(self, task: Task, picks: list[Pick]) -> None:
        """`picks` is the state, which a checkpoint saves."""
        holdout, seed = task.plan.holdout, task.settings.seed
        self.task, self.codes, self.picks = task, task.codes[holdout.validation], picks
        places, groups = torch.arange(len(self.codes)), task.plan.groups[holdout.validation]
        parts = split(self.codes, places, 0.5, by_classes=holdout.kind == "classes", seed=seed, groups=groups)
        self.halves: list[Tensor] = []
        if parts is not None and holdout.kind != "nothing":
            halves = [some_rows(self.codes, parts.fitted, MOST_SCORED, seed), parts.scored]
            self.halves = (
                halves if all(len(paired_classes(self.codes, one, groups)) for one in halves) else []
            )

    def offer(self, embeddings: Tensor) -> None:
        """Take one epoch's embeddings of the held-out rows."""
        rows = self.task.plan.holdout.validation
        scores = [
            self.task.score_queries(embeddings[one], rows[one]).average_precision for one in self.halves
        ]
        for side, (own, other) in enumerate(zip(scores, reversed(scores), strict=True)):
            if side == len(self.picks) or float(own.mean()) > self.picks[side].score:
                self.picks[side : side + 1] = [Pick(score=float(own.mean()), other_half=other.tolist())]

    def precisions(self) -> list[Precisions]:
        scores = [torch.tensor(pick.other_half, dtype=torch.float64) for pick in self.picks]
        return list(zip(reversed(self.halves), scores, strict=True))


def summarize(
    task: Task, history: list[dict[str, Any]], best_epoch: int, fair: list[Precisions], **more: Any
) -> Summary:
    """`fair` holds scores of the trained model from rows that chose nothing about it."""
    holdout, settings = task.plan.holdout, task.settings
    rows, features = holdout.validation, task.features[holdout.validation]
    mean, axes = task.principal_axes(holdout.training, min(settings.dim, features.shape[1]))
    projected = (features - mean) @ axes.T
    scale = baseline(lambda scale: task.score_queries(scale(features), rows))[0]
    scale_of_pca = baseline(lambda scale: task.score_queries(scale(projected), rows))[0]
    scores: dict[Any, Any] = {
        "untrained": task.score(scale(features), rows, learned=False),
        "pca": task.score(scale_of_pca(projected), rows, learned=False),
        "trained": {key: value for key, value in history[best_epoch].items() if key not in ("epoch", "loss")},
    }
    untrained, pca, trained = (one[settings.judged_by] for one in scores.values())
    gain = _gain(task, fair, scale) if fair and holdout.kind != "nothing" else None
    training, validation = (
        Part(samples=len(part), classes=len(task.codes[part].unique())) for part in (holdout.training, rows)
    )
    return Summary(
        features=features.shape[1],
        dim=settings.dim,
        held_out=holdout.kind,
        training=training,
        validation=validation,
        scores=scores,
        criterion=settings.judged_by,
        unscaled_map_at_r=scores["untrained"]["map_at_r"] if scale is as_they_are else None,
        gain={"map_at_r": gain} if gain else None,
        helped=gain is not None and gain[0] > 0 and trained >= max(untrained, pca) + _NOTICEABLE,
        best_epoch=best_epoch,
        refit=bool(settings.refit),
        history=history,
        **more,
    )


def _gain(task: Task, fair: list[Precisions], scale: Callable[[Tensor], Tensor]) -> list[float]:
    """The 95 % interval of the gain in MAP@R over the untrained features, at their best."""
    holdout, gains, queries = task.plan.holdout, [], []
    for places, trained in fair:
        rows = holdout.validation[places]
        before = task.score_queries(scale(task.features[rows]), rows)
        gains.append(trained - before.average_precision)
        queries.append(rows[before.rows])
    new_classes = holdout.kind == "classes"
    units = (task.codes if new_classes else task.plan.groups)[torch.cat(queries)]
    return list(gain_interval(torch.cat(gains), units, new_classes=new_classes))
