"""From a user's data to a finished run: read, plan, prepare, fit, assess, refit, save."""

import contextlib
import os
import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quotorch._errors import UserError
from quotorch._machine import Machine, choose_machine, joining_ranks
from quotorch.data import Samples, read_samples
from quotorch.runs import checkpoint
from quotorch.runs.folder import Run
from quotorch.runs.formats import Description, StoredPlan, Summary
from quotorch.runs.report import render_report
from quotorch.training.assessment import summarize
from quotorch.training.fitting import Watch, fit
from quotorch.training.methods.base import CUSTOM, Loss
from quotorch.training.options import as_typed, flag
from quotorch.training.plan import make_plan
from quotorch.training.settings import OPTIONS, Settings
from quotorch.training.task import Task, prepare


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
    """Learn an embedding from labelled images or features, as `quotorch train DATA --out RUN` does.

    Args:
        data: A folder of class folders, a `.csv` of paths and labels, or an `.npz` of features and labels.
        out: The folder for the model and its report. It must be new or empty, unless `resume` is set.
        loss: The name of a loss, or any function `loss(embeddings, labels)`. Its labels number the classes
            from 0, in sorted order. If it is a torch module, its own parameters are trained too.
        resume: Go on with the unfinished run in `out`, under the settings that it was begun with.
        device: Where to compute, such as `"cpu"` or `"cuda:1"`. By default, a GPU if there is one.
        precision: The number format of the backbone: `"float32"`, `"bfloat16"` or `"float16"`. By default,
            bfloat16 on a GPU that has it, and else float32.
        workers: How many processes load images. By default, none on a CPU and up to 8 for a GPU.
        progress: Whether to show progress bars.
        **settings: The command's other options, with `_` for `-`, such as `dim=64` or `finetune=True`.
            `quotorch train --help` and the reference's page of commands list them all.

    Returns:
        The run's scores, as `quotorch train --json` prints them.
    """
    if isinstance(loss, type):
        raise UserError(f"loss is the class {loss.__name__}: give an instance, such as {loss.__name__}()")
    custom = loss if callable(loss) else None
    given = Settings.of({**settings, "loss": loss if custom is None else CUSTOM})
    machine = choose_machine(device, precision, workers, progress=progress)
    summary = train_run(
        Run(out),
        lambda: read_samples(Path(data), split="train"),
        given,
        machine,
        resume=resume,
        custom=custom,
    )
    return summary.model_dump()


# So that help(qt.train) lists every keyword.
train.__doc__ = f"{train.__doc__}\n    Keyword Args:\n" + "\n".join(
    textwrap.fill(f"{name}: {one.described()}", 110, initial_indent=" " * 8, subsequent_indent=" " * 12)
    for name, one in OPTIONS.items()
    if name != "loss"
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
) -> Summary:
    with (
        joining_ranks(alone) as machine,
        torch.random.fork_rng(devices=[machine.device] if machine.device.type == "cuda" else []),
        torch.enable_grad(),
        contextlib.ExitStack() as stack,
    ):
        stored = machine.on_first(lambda: run.to_resume(resume))
        samples = machine.on_each(read)[0]
        if stored is not None:
            given = _resumed(stored, given, samples, run)
            if machine.on_first(run.state) == "finished":
                return machine.on_first(run.summary)
        elif resume:
            warnings.warn(f"{run.folder} has nothing to resume, so training starts anew", stacklevel=2)
        if given.loss == CUSTOM and custom is None:
            raise UserError("a custom loss is a function: pass it to quotorch.train as loss=")
        plan = make_plan(samples, given)
        fingerprint = plan.samples.fingerprint()

        def claim() -> None:
            stack.enter_context(run.locked())
            if run.to_resume(resume) is None:  # asked again, now that no one else can begin
                run.begin(StoredPlan(settings=plan.settings.as_dict(), data_fingerprint=fingerprint))

        machine.on_first(claim)  # before the slow part, so that --resume finds the settings
        task = prepare(plan, machine, custom)
        description = Description.of(task.model, task.settings.as_dict(), fingerprint)
        machine.on_first(lambda: run.record(description))
        return _complete(task, run, watch)


def _resumed(stored: StoredPlan, given: Settings, samples: Samples, run: Run) -> Settings:
    """The settings that the run was begun with, if the given ones and the data agree with them."""
    try:
        settings = Settings.stored(stored.settings)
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
    run.check_same_data(stored.data_fingerprint, settings.for_method().arranged(samples).paired())
    return settings


def _complete(task: Task, run: Run, watch: Watch | None) -> Summary:
    settings, holdout = task.settings, task.plan.holdout
    learners = nn.ModuleList(
        one for one in (task.model.comparer, task.custom_loss) if isinstance(one, nn.Module)
    )
    untaught = checkpoint.snapshot(learners)
    result = fit(
        task, holdout.training, epochs=settings.epochs, judged=holdout.validation, run=run, watch=watch
    )
    summary, embeddings = summarize(task, result), task.embed(holdout.validation).cpu()
    report = task.machine.on_first(
        lambda: render_report(
            run.folder.resolve().name,
            summary,
            {flag(name): value for name, value in settings.as_dict().items()},
            task.plan.samples.take(holdout.validation),
            embeddings,
            result.class_weights,
        )
    )
    if settings.refit:
        everything = torch.arange(len(task.codes))
        learners.load_state_dict(untaught)
        task.start(everything)
        if result.best_epoch:
            fit(task, everything, epochs=result.best_epoch, watch=watch)
    task.machine.on_first(lambda: run.finish(task.model, report, summary))
    return summary
