"""Measures how much nearer to each other a model puts its training samples than new ones."""

from dataclasses import dataclass

import torch

from quotorch.data.holdout import Holdout
from quotorch.evaluation._nearest import ExactSearch
from quotorch.metric.splits import some_rows
from quotorch.runs.calibration import Calibration, Probes, leave_one_out, probe, sampled
from quotorch.runs.formats import CalibrationNotes
from quotorch.training.task import Task

_MOST_REFERENCES = 20_000


@dataclass(frozen=True)
class TrainHoldoutGap:
    by_classes: bool
    held_out: Probes
    trained: Probes


def measure_gap(task: Task, holdout: Holdout) -> TrainHoldoutGap | None:
    """Call this while the task's model has seen only `holdout.training`."""
    if holdout.kind == "nothing":
        return None
    known, codes = some_rows(task.codes, holdout.training, _MOST_REFERENCES, task.settings.seed), task.codes
    search, new = ExactSearch(task.embed(known).float().cpu()), holdout.validation
    if holdout.kind == "classes":
        held_out = leave_one_out(ExactSearch(task.embed(new).float().cpu()), codes[new])
    else:
        new = sampled(new[torch.isin(codes[new], codes[known])])
        if not len(new):
            return None
        held_out = probe(search, codes[known], task.embed(new).float().cpu(), codes[new], False)
    return TrainHoldoutGap(holdout.kind == "classes", held_out, leave_one_out(search, codes[known]))


def calibration_of(task: Task, gap: TrainHoldoutGap | None) -> Calibration | None:
    """Call this once the model is the one that is saved."""
    if gap is None:
        return None
    seen = task.seen
    notes = CalibrationNotes(held_out="classes" if gap.by_classes else "samples", trained_on=len(seen))
    return Calibration(gap.held_out, gap.trained.distances, task.embed(sampled(seen)).cpu(), notes)
