"""One model trained on some rows of the data, with its best epoch kept and a checkpoint after each."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from quotorch import optim
from quotorch.data.batches import image_batches
from quotorch.models.embedder import Embedder
from quotorch.runs import checkpoint
from quotorch.runs.folder import Run
from quotorch.training.assessment import CrossedHalves, Precisions
from quotorch.training.loop import Objective, train_epochs
from quotorch.training.methods.base import Criterion, Method
from quotorch.training.plan import in_batches
from quotorch.training.task import Task, Watch


@dataclass
class Fit:
    criterion: Criterion
    history: list[dict[str, Any]] = field(default_factory=list)  # from epoch 0, the start
    best_epoch: int = 0
    class_weights: Tensor | None = None  # WLMNC's ω after the last epoch
    fair_precisions: list[Precisions] = field(default_factory=list)


class TaskBatches:
    """The batches of some rows of a task. Each pass over it is the next epoch."""

    def __init__(self, task: Task, rows: Tensor, criterion: Criterion, epochs: int, done: int) -> None:
        self.task, self.rows, self.criterion, self.epochs, self.epoch = task, rows, criterion, epochs, done
        part = task.plan.samples.without_features().take(rows)
        self.sampler = in_batches(task.settings).sampler(part.labels, part.groups)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        task, machine, epoch = self.task, self.task.machine, self.epoch
        self.epoch += 1
        # All that is random in an epoch follows from its number, so a checkpoint needs no generator's state.
        seed = [task.settings.seed, epoch, machine.rank]
        machine.seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        self.sampler.set_epoch(epoch)
        batches = [self.rows[batch] for batch in self.sampler]
        inputs: Iterator[Tensor] = (task.features[rows].to(machine.device) for rows in batches)
        if task.settings.finetune and task.model.backbone is not None:
            requests = [(rows.tolist(), [*seed, step]) for step, rows in enumerate(batches)]
            steps = task.model.backbone.preprocessing
            inputs = image_batches(
                task.plan.samples.names, requests, steps, machine, augment=task.settings.augment
            )
        codes = task.codes[self.rows]
        for step, (rows, batch) in enumerate(zip(batches, inputs, strict=True)):
            progress = (epoch + step / len(self)) / self.epochs
            self.criterion.before_step(progress, codes, lambda places: task.embed(self.rows[places]))
            yield batch, task.codes[rows].to(machine.device)


def fit(
    task: Task,
    rows: Tensor,
    *,
    epochs: int,
    judged: Tensor | None = None,
    run: Run | None = None,
    watch: Watch | None = None,
) -> Fit:
    """Train the model from its present state, and leave it in the one that is best on the `judged` rows.

    With a `run`, it goes on from that run's checkpoint, and writes a new one after each epoch.
    """
    s, machine, model = in_batches(task.settings), task.machine, task.model
    result = Fit(s.criterion(model.comparer, task.custom_loss))
    objective = Objective(model if s.finetune else model.head, result.criterion).to(machine.device)
    optimizer = _optimizer(s, objective, model)
    scaler = torch.amp.GradScaler(
        machine.device.type, enabled=bool(s.finetune) and machine.precision == torch.half
    )
    state = checkpoint.Training(objective, optimizer, scaler, result.history)
    halves = CrossedHalves(task, state.picks)

    def judge(entry: dict[str, Any]) -> None:
        if judged is not None:
            embeddings = task.embed(judged)
            entry |= task.score(embeddings, judged)
            halves.offer(embeddings)
        result.history.append(entry)
        if _best_epoch(result.history, s) == entry["epoch"]:
            state.keep_as_best()

    if run is None or not state.restore(machine.on_first(lambda: checkpoint.read(run.checkpoint))):
        judge({"epoch": 0})
    elif judged is not None and not state.picks:  # absent from checkpoints that predate `picks`
        halves.offer(task.embed(judged))
    done = len(result.history) - 1
    batches = TaskBatches(task, task.plan.usable(rows, task.codes), result.criterion, s.epochs, done)
    first_step, steps = done * len(batches), epochs * len(batches)
    # A head alone keeps its rate, so that its best epoch is also how long to train it on more data.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: (1 + math.cos(math.pi * (first_step + step) / steps)) / 2 if s.finetune else 1.0,
    )
    trained: nn.Module = objective
    if machine.ranks > 1:
        # Each rank keeps its own batch statistics. Newer torch has another name for that.
        known = inspect.signature(DistributedDataParallel).parameters
        apart: dict[str, Any] = {
            "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
        }
        trained = DistributedDataParallel(objective, find_unused_parameters=bool(s.finetune), **apart)
    stage = "training" if judged is not None else "refitting"
    label = stage if machine.progress else None
    for epoch in train_epochs(
        trained, batches, optimizer, epochs=epochs, done=done, scheduler=scheduler, scaler=scaler, label=label
    ):
        judge({"epoch": epoch.number, "loss": epoch.loss})
        score = result.history[-1].get(s.judged_by)
        if score is not None:
            epoch.show(score=f"{score:.1%}")
        if run is not None:
            machine.on_first(lambda: state.save(run.checkpoint))
        if watch is not None:
            watch(
                {"stage": stage, "epoch": epoch.number, "epochs": epochs, "loss": epoch.loss, "score": score}
            )
    result.class_weights = result.criterion.class_weights()
    result.fair_precisions = [] if judged is None else halves.precisions()
    state.return_to_best()
    result.best_epoch = _best_epoch(result.history, s)
    return result


def _best_epoch(history: list[dict[str, Any]], s: Method) -> int:
    if not s.validation or s.judged_by not in history[0]:
        return history[-1]["epoch"]
    return max(history, key=lambda entry: entry[s.judged_by])["epoch"]


def _optimizer(s: Method, objective: Objective, model: Embedder) -> torch.optim.Optimizer:
    backbone = list(model.backbone.parameters()) if s.finetune and model.backbone is not None else []
    known = set(backbone)
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in objective.parameters() if parameter not in known]}
    ]
    if backbone:
        groups.append({"params": backbone, "lr": s.backbone_lr})
    if s.optimizer == "sgd":
        return optim.RiemannianSGD(groups, s.lr, momentum=0.9, weight_decay=s.weight_decay)
    kind = optim.RiemannianAdam if s.optimizer == "adam" else optim.RiemannianRMSprop
    return kind(groups, s.lr, weight_decay=s.weight_decay)
