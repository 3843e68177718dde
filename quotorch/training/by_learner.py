"""Trains a head as `MetricLearner` does: choose a recipe, fit and score it, and refit to all the data."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from quotorch.data.holdout import Holdout
from quotorch.metric.projection import Projection
from quotorch.metric.selection import USUAL_ITERATIONS, Search, Trial
from quotorch.metric.splits import split
from quotorch.training.assessment import Outcome, precisions_of, summarize
from quotorch.training.calibrating import calibration_of, measure_gap
from quotorch.training.task import Task, Watch


def train_by_learner(task: Task, watch: Watch) -> Outcome:
    s, holdout, machine = task.settings, task.plan.holdout, task.machine
    search = Search(
        task.features.to("cpu" if machine.device.type == "mps" else machine.device),  # it needs float64
        task.codes,
        width=s.dim,
        unseen_classes=bool(s.unseen_classes),
        normalize=True,  # as every run's embeddings have length one
        iterations=USUAL_ITERATIONS,
        seed=s.seed,
        progress=machine.progress,
    )

    def tell(trial: Trial, done: int, most: int) -> None:
        watch(
            {
                "stage": "training",
                "epoch": done,
                "epochs": most,
                "loss": 1 - trial.map_at_r,
                "score": trial.map_at_r,
            }
        )

    recipe, trials = search.choose(holdout.training, tell)
    # The closed-form start counts as epoch 0, and all of the solver's work as epoch 1.
    history: list[dict[str, Any]] = []
    for stage in dict.fromkeys([dataclasses.replace(recipe, pull=None), recipe]):
        projection = search.fit(holdout.training, stage, "training")
        embeddings = _embeddings_under(projection, task)
        loss = {} if projection.loss is None else {"loss": projection.loss}
        history.append({"epoch": len(history), **loss, **task.score(embeddings, holdout.validation)})
    rows = torch.arange(len(embeddings))
    summary = summarize(
        task,
        history,
        len(history) - 1,
        [(rows, precisions_of(embeddings, task.codes[holdout.validation]))],
        chosen=dataclasses.asdict(recipe),
        trials=[trial.as_dict() for trial in trials],
    )
    gap = None
    if holdout.kind == "classes":  # `classify` meets new samples of known classes, so hold out some of those
        part = split(task.codes, torch.arange(len(task.codes)), 0.2, by_classes=False, seed=s.seed)
        if part is not None and not part.by_classes:
            other = search.fit(part.fitted, recipe, "calibrating")
            gap = measure_gap(
                task, Holdout("samples", part.fitted, part.scored), lambda rows: other(task.features[rows])
            )
    gap = gap or measure_gap(task, holdout, task.embed)
    if s.refit:
        _embeddings_under(search.fit(torch.arange(len(task.codes)), recipe, "refitting"), task)
    return Outcome(summary, embeddings.cpu(), calibration=calibration_of(task, gap))


@torch.no_grad()
def _embeddings_under(projection: Projection, task: Task) -> Tensor:
    """Make the projection the model's head, and embed the held-out rows."""
    task.model.head.center.copy_(projection.mean)
    task.model.head.layer.weight.copy_(projection.matrix)
    return task.embed(task.plan.holdout.validation)
