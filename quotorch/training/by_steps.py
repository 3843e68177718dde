"""Trains a model in batches: fit it, score its best epoch, and fit it again to all the data."""

import torch
from torch import nn

from quotorch.runs import checkpoint
from quotorch.runs.folder import Run
from quotorch.training.assessment import Outcome, summarize
from quotorch.training.calibrating import calibration_of, measure_gap
from quotorch.training.fitting import fit
from quotorch.training.task import Task, Watch


def train_by_steps(task: Task, run: Run, watch: Watch) -> Outcome:
    settings, holdout = task.settings, task.plan.holdout
    learners = nn.ModuleList(
        one for one in (task.model.comparer, task.custom_loss) if isinstance(one, nn.Module)
    )
    untaught, counters = checkpoint.snapshot(learners), checkpoint.counters_of(learners)
    result = fit(
        task, holdout.training, epochs=settings.epochs, judged=holdout.validation, run=run, watch=watch
    )
    summary = summarize(
        task,
        result.history,
        result.best_epoch,
        result.fair_precisions,
        kept_before_switch=result.criterion.awaits_switch(),
    )
    embeddings, gap = task.embed(holdout.validation).cpu(), measure_gap(task, holdout)
    if settings.refit:
        everything = torch.arange(len(task.codes))
        learners.load_state_dict(untaught)
        checkpoint.set_counters(learners, counters)
        task.start(everything)
        if result.best_epoch:
            fit(task, everything, epochs=result.best_epoch, watch=watch)
    return Outcome(summary, embeddings, result.class_weights, calibration_of(task, gap))
