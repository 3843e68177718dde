"""From a user's data to a finished run."""

import contextlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quotorch._errors import UserError
from quotorch.training import checkpoint, defaults, storage
from quotorch.training.data import Samples, read_samples
from quotorch.training.fitting import Task, Watch, fit
from quotorch.training.holdout import Holdout
from quotorch.training.loop import Loss
from quotorch.training.machine import Machine, choose_machine, joining_ranks
from quotorch.training.preparation import plan, prepare, trainable
from quotorch.training.report import render_report
from quotorch.training.run import Run
from quotorch.training.settings import Settings, flag
from quotorch.training.summary import summarize


def train(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    loss: str | Loss | None = None,
    resume: bool = False,
    device: str | None = None,
    precision: str | None = None,
    workers: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Do what ``quotorch train DATA --out RUN`` does, and return the run's scores.

    Args:
        loss: a name, or any ``loss(embeddings, labels)``. Labels number the classes from 0, in sorted
            order. A module's own parameters are trained too.
        settings: the command's other options, with ``_`` for ``-``: ``dim=64``, ``finetune=True``.
    """
    if isinstance(loss, type):
        raise UserError(f"loss is the class {loss.__name__}: give an instance, such as {loss.__name__}()")
    custom = loss if callable(loss) else None
    given = Settings.of({**settings, "loss": loss if custom is None else "custom"})
    machine = choose_machine(device, precision, workers, progress=progress)
    return train_run(
        Run(out),
        lambda: read_samples(Path(data), split="train"),
        given,
        machine,
        resume=resume,
        custom=custom,
    )


def train_run(
    run: Run,
    read: Callable[[], Samples],
    given: Settings,
    alone: Machine,
    *,
    resume: bool,
    custom: Loss | None = None,
    watch: Watch | None = None,
) -> dict[str, Any]:
    with (
        joining_ranks(alone) as machine,
        torch.random.fork_rng(devices=[machine.device] if machine.device.type == "cuda" else []),
        torch.enable_grad(),
        contextlib.ExitStack() as stack,
    ):
        stored = machine.on_first(lambda: stored_run(run, resume))
        samples = trainable(
            machine.on_each(read)[0], given if stored is None else Settings.of(stored["settings"])
        )
        fingerprint = samples.fingerprint()
        if stored is None:
            if resume:
                warnings.warn(f"{run.folder} has nothing to resume, so training starts anew", stacklevel=2)
            chosen = defaults.completed(given, images=samples.features is None)
        else:
            chosen = _resumed_settings(stored, given, fingerprint, run)
            if machine.on_first(run.state) == "finished":
                return machine.on_first(lambda: storage.read_json(run.scores))
        if chosen.loss == "custom" and custom is None:
            raise UserError("a custom loss is a function: pass it to quotorch.train as loss=")
        chosen, model, holdout = plan(chosen, samples, machine)

        def claim() -> None:
            stack.enter_context(run.locked())
            stored_run(run, resume)  # asked again, now that no one else can begin
            run.begin(chosen, model, fingerprint)  # before the slow part, so that --resume finds the settings

        machine.on_first(claim)
        task = prepare(chosen, model, holdout, samples, machine)
        task.custom_loss, task.watch = custom, watch
        machine.on_first(lambda: run.begin(task.settings, model, fingerprint))
        return _complete(task, holdout, run)


def stored_run(run: Run, resume: bool) -> dict[str, Any] | None:
    if run.ticket.exists():
        server = storage.read_json(run.ticket)["server"]
        raise UserError(
            f"{run.folder} is waiting for a job: add --resume --server {server}, or give --out another folder"
        )
    state = run.state()
    if resume and state != "new":
        return run.describe()
    if state == "finished":
        raise UserError(f"{run.folder} is a finished run: give --out another folder, or delete this one")
    if state == "unfinished":
        raise UserError(f"{run.folder} is an unfinished run: add --resume, or give --out another folder")
    return None


def _resumed_settings(stored: dict[str, Any], given: Settings, fingerprint: str, run: Run) -> Settings:
    settings = Settings.of(stored["settings"])
    for name, value in given.as_dict().items():
        if value != getattr(settings, name):
            raise UserError(
                f"{run.folder} was begun with {flag(name)} {getattr(settings, name)}, not {value}: "
                "drop the option to resume, or give --out another folder"
            )
    check_same_data(stored, fingerprint, run)
    return settings


def check_same_data(stored: dict[str, Any], fingerprint: str, run: Run) -> None:
    if fingerprint != stored["data_fingerprint"]:
        raise UserError(f"{run.folder} was begun on other data: restore that, or give --out another folder")


def _complete(task: Task, holdout: Holdout, run: Run) -> dict[str, Any]:
    learners = nn.ModuleList(
        one for one in (task.model.comparer, task.custom_loss) if isinstance(one, nn.Module)
    )
    untaught = checkpoint.snapshot(learners)
    result = fit(task, holdout.training, epochs=task.settings.epochs, judged=holdout.validation, run=run)
    summary = summarize(task, holdout, result)
    embeddings = task.embed(holdout.validation).cpu()
    report = task.machine.on_first(
        lambda: render_report(task, holdout, result, summary, embeddings, run.folder)
    )
    if task.settings.refit:
        everything = torch.arange(len(task.samples))
        learners.load_state_dict(untaught)
        task.start(everything)
        if result.best_epoch:
            fit(task, everything, epochs=result.best_epoch)
    task.machine.on_first(lambda: run.finish(task.model, report, summary))
    return summary
