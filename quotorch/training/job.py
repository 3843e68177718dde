"""From a user's data to a finished run: read, plan, prepare, fit, assess, refit, save."""

import contextlib
import dataclasses
import html
import multiprocessing
import os
import random
import textwrap
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from quotorch._torch.default_device import cpu_by_default
from quotorch._torch.machine import Machine, check_precision, choose_machine, joining_ranks
from quotorch._util.errors import UserError
from quotorch._util.old_formats import settings_to_resume
from quotorch.data import Samples, read_samples
from quotorch.data.memory import samples_in_memory
from quotorch.data.samples import Columns
from quotorch.runs.folder import Run
from quotorch.runs.formats import Description, StoredPlan, Summary
from quotorch.runs.report import render_report
from quotorch.training.assessment import Outcome
from quotorch.training.by_learner import train_by_learner
from quotorch.training.by_steps import train_by_steps
from quotorch.training.custom_loss import WatchedFunction
from quotorch.training.methods.base import CUSTOM, Loss
from quotorch.training.options import as_typed, flag
from quotorch.training.plan import make_plan
from quotorch.training.settings import OPTIONS, Settings
from quotorch.training.task import Task, Watch, prepare

Data = str | os.PathLike[str] | tuple[Any, Any]


def train(
    data: Data,
    out: str | os.PathLike[str],
    *,
    labels: str | os.PathLike[str] | None = None,
    loss: str | Loss | None = None,
    resume: bool = False,
    device: str | None = None,
    precision: str | None = None,
    workers: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Learn an embedding from labelled images, text or features, as `quotorch train DATA --out RUN` does.

    Args:
        data: A folder of class folders, a `.csv` or `.parquet` table, an `.npz` of features and labels, or an
            `.npy` of features. Or `(X, y)`, where X is an array, a list of texts or a list of image files.
        out: The folder for the model and its report. It must be new or empty, unless `resume` is set.
        labels: The file of labels that goes with an `.npy`.
        loss: The name of a loss, or any function `loss(embeddings, labels)`. Its labels number the classes
            from 0, in sorted order. If it is a torch module, its own parameters are trained too, and its
            buffers, such as a memory of batches, are saved in each checkpoint and reset for the refit. A
            plain function that hides weights is refused, and one that hides such buffers gets a warning.
        resume: Go on with the unfinished run in `out`, under the settings that it was begun with.
        device: Where to compute, such as `"cpu"` or `"cuda:1"`. By default, a GPU if there is one.
        precision: The number format of the backbone: `"float32"`, `"bfloat16"` or `"float16"`. By default,
            bfloat16 on a GPU that has it, and else float32.
        workers: How many workers load images. By default, none on a CPU and up to 8 for a GPU.
        progress: Whether to show progress bars.
        **settings: The command's other options, with `_` for `-`, such as `dim=64` or `finetune=True`.
            `quotorch train --help` and the reference's page of commands list them all.

    Returns:
        The run's scores, as `quotorch train --json` prints them.
    """
    if isinstance(loss, type):
        raise UserError(f"loss is the class {loss.__name__}: give an instance, such as {loss.__name__}()")
    custom = loss if callable(loss) else None
    if custom is not None and not isinstance(custom, torch.nn.Module):
        custom = WatchedFunction(custom)
    given = Settings.of({**settings, "loss": loss if custom is None else CUSTOM})
    machine = choose_machine(device, precision, workers, progress=progress)

    def read(settings: Settings) -> Samples:
        samples = read_for_training(data, labels, settings)
        check_precision(precision, has_backbone=samples.kind == "images")
        return samples

    return train_run(Run(out), read, given, machine, resume=resume, custom=custom).model_dump()


# So that help(qt.train) lists every keyword.
train.__doc__ = f"{train.__doc__}\n    Keyword Args:\n" + "\n".join(
    textwrap.fill(f"{name}: {one.described()}", 110, initial_indent=" " * 8, subsequent_indent=" " * 12)
    for name, one in OPTIONS.items()
    if name != "loss"
)


def train_run(
    run: Run,
    read: Callable[[Settings], Samples],
    given: Settings,
    alone: Machine,
    *,
    resume: bool,
    custom: Loss | None = None,
    watch: Watch = lambda _: None,
) -> Summary:
    with (
        _process_left_as_it_was(),
        cpu_by_default(),
        joining_ranks(alone) as machine,
        machine.own_random_state(),
        torch.enable_grad(),
        contextlib.ExitStack() as stack,
    ):
        stored = machine.on_first(lambda: run.to_resume(resume))
        asked, given = given, given if stored is None else _resumed(stored, given, run)
        samples = machine.on_each(lambda: read(given))[0]
        if stored is not None:
            run.check_same_data(stored.data_fingerprint, given.for_method().arranged(samples).paired())
            if machine.on_first(run.state) == "finished":
                return machine.on_first(run.checked_summary)
        elif resume:
            warnings.warn(f"{run.folder} has nothing to resume, so training starts anew", stacklevel=2)
        if given.loss == CUSTOM and custom is None:
            raise UserError("a custom loss is a function: pass it to quotorch.train as loss=")
        if stored is not None:
            samples = dataclasses.replace(
                samples, numeric_order=stored.numeric_order, split_version=stored.split_version
            )
        plan = make_plan(samples, given, earlier=stored if isinstance(stored, Description) else None)
        fingerprint = plan.samples.fingerprint()

        def claim() -> Summary | None:
            """Read the folder again, under its lock. Another process may have finished it meanwhile."""
            stack.enter_context(run.locked())
            now = run.to_resume(resume)
            if now is None:
                settings = plan.settings.as_dict()
                run.begin(
                    StoredPlan(
                        settings=settings,
                        data_fingerprint=fingerprint,
                        numeric_order=True,
                        split_version=samples.split_version,
                    )
                )
            elif run.state() == "finished":
                _resumed(now, asked, run)
                run.check_same_data(now.data_fingerprint, plan.samples)
                return run.checked_summary()
            elif now != stored:
                raise UserError(f"another process has just written into {run.folder}: repeat the command")
            return None

        finished = machine.on_first(claim)  # before the slow part, so that --resume finds the settings
        if finished is not None:
            return finished
        task = prepare(plan, machine, custom)

        def record() -> None:
            run.record(Description.of(task.model, task.settings.as_dict(), fingerprint, plan.samples))

        machine.on_first(record)
        if plan.settings.stepwise:
            outcome = train_by_steps(task, run, watch)
        else:
            outcome = train_by_learner(task, watch)
            machine.on_first(record)  # the learner has chosen whether the head has a constant coordinate
        machine.on_first(lambda: _save(task, outcome, run))
        return outcome.summary


@contextlib.contextmanager
def _process_left_as_it_was() -> Iterator[None]:
    """Libraries draw random numbers as they are imported, and loaders fix how processes start."""
    state, method = random.getstate(), multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    finally:
        random.setstate(state)
        multiprocessing.set_start_method(method, force=True)


def _resumed(stored: StoredPlan, given: Settings, run: Run) -> Settings:
    """The settings that the run was begun with, if the given ones agree with them."""
    try:
        settings = Settings.stored(settings_to_resume(stored.settings))
    except UserError as error:
        raise UserError(f"the settings that are stored in {run.folder} are damaged: {error}") from error
    for name, value in given.as_dict().items():
        before = getattr(settings, name)
        if value != before:
            begun = "without" if before is None else f"with {as_typed(name, before)}, not"
            raise UserError(
                f"{run.folder} was begun {begun} {as_typed(name, value)}: "
                "drop the option to resume, or give --out another folder"
            )
    return settings


def _save(task: Task, outcome: Outcome, run: Run) -> None:
    run.keep(task.model, outcome.calibration, task.plan.samples.digests()[task.seen])
    try:
        report = render_report(
            run.folder.resolve().name,
            outcome.summary,
            {flag(name): value for name, value in task.settings.as_dict().items()},
            task.plan.samples.take(task.plan.holdout.validation),
            outcome.embeddings,
            outcome.class_weights,
        )
    except Exception as error:  # whatever a plot does, the training is done and worth keeping
        fault = f"the model is saved, but its report could not be drawn: {type(error).__name__}: {error}"
        warnings.warn(fault, stacklevel=1)
        report = f'<!doctype html><meta charset="utf-8"><p>{html.escape(fault)}</p>'
    run.finish(report, outcome.summary)


def read_for_training(data: Data, labels: str | os.PathLike[str] | None, settings: Settings) -> Samples:
    columns, exact = Columns.named_in(settings.as_dict()), bool(settings.exact_labels)
    if isinstance(data, str | os.PathLike):
        return read_samples(
            Path(data),
            split="train",
            columns=columns,
            labels=Path(labels) if labels else None,
            exact_labels=exact,
        )
    if not isinstance(data, tuple | list):
        raise UserError(
            f"data is a {type(data).__name__}: give a path, or the samples and their labels as (X, y)"
        )
    if labels is not None or dataclasses.replace(columns, group=None).names():
        raise UserError("labels= and the names of columns are for files: drop them, as (X, y) says it all")
    return samples_in_memory(
        tuple(data), group=columns.group, is_text=settings.text_model is not None, exact_labels=exact
    )
