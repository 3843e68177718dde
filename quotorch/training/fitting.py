"""One model trained on some rows of the data, with its best epoch kept and a checkpoint after each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from quotorch import optim
from quotorch.nn._pca import principal_directions
from quotorch.training import checkpoint
from quotorch.training.data import Samples
from quotorch.training.features import features_of
from quotorch.training.loading import image_batches
from quotorch.training.loop import Loss, Objective, train_epochs
from quotorch.training.machine import Machine
from quotorch.training.methods import Criterion, build_criterion, build_sampler, usable_rows
from quotorch.training.model import Embedder
from quotorch.training.run import Run
from quotorch.training.scoring import Scores, few_shot_scores, retrieval_scores, validation_episodes
from quotorch.training.settings import Settings

Watch = Callable[[dict[str, Any]], None]  # is told the stage, epoch, epochs, loss and score after each epoch


@dataclass
class Task:
    """What every fit of a job shares."""

    settings: Settings
    samples: Samples
    codes: Tensor
    features: Tensor  # from the backbone before any training
    model: Embedder
    machine: Machine
    custom_loss: Loss | None = None
    watch: Watch | None = None

    @property
    def criterion_name(self) -> str:
        return "accuracy" if self.settings.method == "episodic" else "map_at_r"

    @torch.no_grad()
    def embed(self, rows: Tensor) -> Tensor:
        """On the device, in evaluation mode."""
        features, backbone = self.features[rows], self.model.backbone
        if self.settings.finetune and backbone is not None:
            if self.machine.ranks > 1:  # each rank has batch statistics of its own
                for buffer in backbone.buffers():
                    torch.distributed.broadcast(buffer, 0)
            was_training = backbone.training
            features = features_of(backbone, self.samples.take(rows).names, self.machine, cache=False)
            backbone.train(was_training)
        return self.model.head(features.to(self.machine.device))

    def score(self, embeddings: Tensor, rows: Tensor, *, learned: bool = True) -> Scores:
        codes = self.codes[rows]
        scores = retrieval_scores(embeddings, codes)
        if self.settings.method == "episodic":
            comparer = self.model.comparer if learned else None
            scores |= few_shot_scores(
                embeddings, codes, comparer, **validation_episodes(codes, self.settings.shots)
            )
        return scores

    def principal_axes(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the leading directions. With fewer samples than directions, the rest are arbitrary."""
        features, dim = self.features[rows], self.settings.dim
        mean = features.mean(0)
        padded = (
            torch.cat([features, mean.expand(max(0, dim - len(rows)), -1)]) if len(rows) < dim else features
        )
        return mean, principal_directions(padded, len(mean), dim).float()

    @torch.no_grad()
    def start(self, rows: Tensor) -> None:
        """Start the head as PCA of these rows. A backbone from scratch has no features worth that yet."""
        head = self.model.head
        head.layer.reset_parameters()
        if self.settings.finetune and not self.settings.pretrained:
            nn.init.orthogonal_(head.layer.weight)
            return
        for target, value in zip((head.center, head.layer.weight), self.principal_axes(rows), strict=True):
            target.copy_(value)


@dataclass
class Fit:
    criterion: Criterion
    history: list[dict[str, Any]] = field(default_factory=list)  # from epoch 0, the start
    best_epoch: int = 0
    class_weights: Tensor | None = None  # WLMNC's ω after the last epoch


class TaskBatches:
    def __init__(self, task: Task, rows: Tensor, criterion: Criterion, epochs: int, done: int) -> None:
        self.task, self.rows, self.criterion, self.epochs, self.epoch = task, rows, criterion, epochs, done
        part = replace(task.samples, features=None).take(rows)
        self.sampler = build_sampler(task.settings, part.labels, part.groups)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        task, machine, epoch = self.task, self.task.machine, self.epoch
        self.epoch += 1
        # All that is random in an epoch follows from its number, so a checkpoint needs no generator's state.
        seed = [task.settings.seed, epoch, machine.rank]
        torch.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        self.sampler.set_epoch(epoch)
        batches = [self.rows[batch] for batch in self.sampler]
        inputs: Iterator[Tensor] = (task.features[rows].to(machine.device) for rows in batches)
        if task.settings.finetune and task.model.backbone is not None:
            requests = [(rows.tolist(), [*seed, step]) for step, rows in enumerate(batches)]
            steps = task.model.backbone.preprocessing
            inputs = image_batches(
                task.samples.names, requests, steps, machine, augment=task.settings.augment
            )
        codes = task.codes[self.rows]
        for step, (rows, batch) in enumerate(zip(batches, inputs, strict=True)):
            progress = (epoch + step / len(self)) / self.epochs
            self.criterion.before_step(progress, codes, lambda places: task.embed(self.rows[places]))
            yield batch, task.codes[rows].to(machine.device)


def fit(
    task: Task, rows: Tensor, *, epochs: int, judged: Tensor | None = None, run: Run | None = None
) -> Fit:
    """Train the model from its present state, and leave it in the one that is best on the ``judged`` rows."""
    s, machine, model = task.settings, task.machine, task.model
    result = Fit(build_criterion(s, model, task.custom_loss).to(machine.device))
    objective = Objective(model if s.finetune else model.head, result.criterion)
    optimizer = _optimizer(s, objective, model)
    scaler = torch.amp.GradScaler(
        machine.device.type, enabled=bool(s.finetune) and machine.precision == torch.half
    )
    state = checkpoint.Training(objective, optimizer, scaler, result.history)

    def judge(entry: dict[str, Any]) -> None:
        if judged is not None:
            entry |= task.score(task.embed(judged), judged)
        result.history.append(entry)
        if _best_epoch(result.history, task) == entry["epoch"]:
            state.keep_as_best()

    if run is None or not state.restore(machine.on_first(lambda: checkpoint.read(run.checkpoint))):
        judge({"epoch": 0})
    done = len(result.history) - 1
    batches = TaskBatches(task, usable_rows(s, task.codes, rows), result.criterion, s.epochs, done)
    first_step, steps = done * len(batches), epochs * len(batches)
    # A head alone keeps its rate, so that its best epoch is also how long to train it on more data.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: (1 + math.cos(math.pi * (first_step + step) / steps)) / 2 if s.finetune else 1.0,
    )
    trained: nn.Module = objective
    if machine.ranks > 1:
        trained = DistributedDataParallel(
            objective, broadcast_buffers=False, find_unused_parameters=bool(s.finetune)
        )
    stage = "training" if judged is not None else "refitting"
    label = stage if machine.progress else None
    for epoch in train_epochs(
        trained, batches, optimizer, epochs=epochs, done=done, scheduler=scheduler, scaler=scaler, label=label
    ):
        judge({"epoch": epoch.number, "loss": epoch.loss})
        score = result.history[-1].get(task.criterion_name)
        if score is not None:
            epoch.show(score=f"{score:.1%}")
        if run is not None:
            machine.on_first(lambda: state.save(run.checkpoint))
        if task.watch is not None:
            task.watch(
                {"stage": stage, "epoch": epoch.number, "epochs": epochs, "loss": epoch.loss, "score": score}
            )
    result.class_weights = result.criterion.class_weights()
    state.return_to_best()
    result.best_epoch = _best_epoch(result.history, task)
    return result


def _best_epoch(history: list[dict[str, Any]], task: Task) -> int:
    if not task.settings.validation or task.criterion_name not in history[0]:
        return history[-1]["epoch"]
    return max(history, key=lambda entry: entry[task.criterion_name])["epoch"]


def _optimizer(s: Settings, objective: Objective, model: Embedder) -> torch.optim.Optimizer:
    backbone = list(model.backbone.parameters()) if s.finetune and model.backbone is not None else []
    known = set(backbone)
    groups = [{"params": [parameter for parameter in objective.parameters() if parameter not in known]}]
    if backbone:
        groups.append({"params": backbone, "lr": s.backbone_lr})  # type: ignore[dict-item]
    if s.optimizer == "sgd":
        return optim.RiemannianSGD(groups, s.lr, momentum=0.9, weight_decay=s.weight_decay)
    kind = optim.RiemannianAdam if s.optimizer == "adam" else optim.RiemannianRMSprop
    return kind(groups, s.lr, weight_decay=s.weight_decay)
