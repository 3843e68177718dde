"""Trains a head as `MetricLearner` does: choose a recipe, fit and score it, and refit to all the data."""

import dataclasses
from typing import Any

import torch

from quotorch.data.holdout import Holdout
from quotorch.metric.projection import Projection
from quotorch.metric.selection import USUAL_ITERATIONS, Search, Trial
from quotorch.models.embedder import Head
from quotorch.training.assessment import Outcome, summarize
from quotorch.training.calibrating import calibration_of, measure_gap
from quotorch.training.task import Task, Watch


def train_by_learner(task: Task, watch: Watch) -> Outcome:
    s, holdout, machine = task.settings, task.plan.holdout, task.machine
    search = Search(
        task.features.to("cpu" if machine.device.type == "mps" else machine.device),  # it needs float64
        task.codes,
        task.plan.groups,
        width=s.dim,
        unseen_classes=bool(s.unseen_classes),
        # Every run's embeddings have length one. Those of plain features may get there by way of a constant.
        normalize=None if task.plan.samples.kind == "features" and s.dim > 1 else True,
        spare=True,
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
        _make_head(task, projection)
        embeddings = task.embed(holdout.validation)
        loss = {} if projection.loss is None else {"loss": projection.loss}
        history.append({"epoch": len(history), **loss, **task.score(embeddings, holdout.validation)})
    judged = recipe
    if s.refit:
        projection, recipe, trials = search.fit_all(recipe, trials)
    known = holdout
    if holdout.kind == "classes":  # `classify` meets new samples of known classes, so hold out some of those
        part = dataclasses.replace(search, unseen_classes=False).split(torch.arange(len(task.codes)), 0.2)
        if part is not None and not part.by_classes:
            known = Holdout("samples", part.fitted, part.scored)
    if known is not holdout or recipe != judged:  # the gap holds only for the recipe that it is measured with
        _make_head(task, search.fit(known.training, recipe, "calibrating"))
    gap = measure_gap(task, known)
    _make_head(task, projection)
    summary = summarize(
        task,
        history,
        len(history) - 1,
        [
            (
                torch.arange(len(embeddings)),
                task.score_queries(embeddings, holdout.validation).average_precision,
            )
        ],
        chosen=dataclasses.asdict(recipe),
        trials=[trial.as_dict() for trial in trials],
    )
    return Outcome(summary, embeddings.cpu(), calibration=calibration_of(task, gap))


@torch.no_grad()
def _make_head(task: Task, projection: Projection) -> None:
    model = task.model
    model.architecture = dataclasses.replace(model.architecture, constant=not projection.normalize)
    model.head = head = Head(model.architecture).to(task.machine.device)
    head.center.copy_(projection.mean)
    head.layer.weight.copy_(projection.matrix[: len(head.layer.weight)])
    head.fit_height(task.features)
