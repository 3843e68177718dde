"""A plan made ready to train: its model, its features, and the choices that needed those features."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quotorch._torch.machine import Machine
from quotorch._torch.precision import off_mps
from quotorch._util.errors import UserError
from quotorch._util.magnitudes import unit_length
from quotorch.data import Samples
from quotorch.evaluation._retrieval import QueryScores, score_queries
from quotorch.metric.splits import some_rows
from quotorch.models.backbones import Backbone, build_backbone, rebuild_backbone
from quotorch.models.embedder import Embedder
from quotorch.models.features import features_of
from quotorch.models.text import TextEncoder
from quotorch.nn._pca import principal_directions
from quotorch.runs.scores import Scores, as_stored, few_shot_scores, retrieval_scores
from quotorch.training.methods.base import Loss, Method
from quotorch.training.options import AUTO
from quotorch.training.plan import Plan, with_near_copies

Watch = Callable[[dict[str, Any]], None]  # is told the stage, epoch, epochs, loss and score after each epoch
_WORTH_MIRRORING = 0.01  # of MAP@R
_MIRROR_ROWS = 2000


@dataclass(frozen=True)
class Task:
    """What every fit of a job shares."""

    plan: Plan
    chosen: dict[str, Any]  # a value for each setting that is "auto" in the plan
    codes: Tensor
    features: Tensor  # from the backbone before any training
    model: Embedder
    machine: Machine
    custom_loss: Loss | None

    @property
    def settings(self) -> Method:
        """The plan's settings, with what was chosen in place of "auto"."""
        return self.plan.settings.model_copy(update=self.chosen)

    @property
    def seen(self) -> Tensor:
        """The rows that the saved model is trained on."""
        return torch.arange(len(self.codes)) if self.settings.refit else self.plan.holdout.training

    def score_queries(self, embeddings: Tensor, rows: Tensor, largest_k: int = 1) -> QueryScores:
        """The rows search each other, but not their own groups."""
        try:
            return score_queries(embeddings, self.codes[rows], largest_k, apart=(self.plan.groups[rows],) * 2)
        except ValueError as error:
            raise UserError(str(error)) from error

    @torch.no_grad()
    def embed(self, rows: Tensor) -> Tensor:
        """The embeddings of these rows, on the device, with the backbone in evaluation mode."""
        features, backbone = self.features[rows], self.model.backbone
        if self.settings.finetune and backbone is not None:
            if self.machine.ranks > 1:  # each rank has batch statistics of its own
                for buffer in backbone.buffers():
                    torch.distributed.broadcast(buffer, 0)
            was_training = backbone.training
            features = features_of(backbone, self.plan.samples.take(rows).names, self.machine, cache=False)
            backbone.train(was_training)
        return self.model.head(features.to(self.machine.device))

    def score(self, embeddings: Tensor, rows: Tensor, *, learned: bool = True) -> Scores:
        """`learned` is false for embeddings that are not the model's, and so don't suit its comparer."""
        codes = self.codes[rows]
        scores = as_stored(self.score_queries(embeddings, rows, 8).averaged())
        episodes = self.settings.episodes_to_score(codes)
        if episodes is not None:
            scores |= few_shot_scores(embeddings, codes, self.model.comparer if learned else None, **episodes)
        return scores

    def principal_axes(self, rows: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The mean and the leading directions. With fewer samples than directions, the rest are arbitrary."""
        features = self.features[rows]
        mean = features.mean(0)
        if len(rows) < dim:
            features = torch.cat([features, mean.expand(dim - len(rows), -1)])
        return mean, principal_directions(features, len(mean), dim).float()

    @torch.no_grad()
    def start(self, rows: Tensor) -> None:
        """Start the head as PCA of these rows, or at random if the backbone's features are random too."""
        head = self.model.head
        head.layer.reset_parameters()
        if self.settings.from_scratch:
            head.layer.weight.copy_(nn.init.orthogonal_(off_mps(head.layer.weight).clone()))
            return
        mean, axes = self.principal_axes(rows, len(head.layer.weight))
        head.center.copy_(mean)
        head.layer.weight.copy_(axes)
        head.fit_height(self.features[rows])


def prepare(plan: Plan, machine: Machine, custom_loss: Loss | None = None) -> Task:
    """Build the model, compute the features, start the head, and choose what the plan left open."""
    s, features, backbone = plan.settings, plan.samples.features, None
    text = TextEncoder.named(s.text_model) if plan.samples.is_text else None
    if text is not None:
        features = machine.on_first(
            lambda: text.features(plan.samples.names, machine.device, progress=machine.progress)
        )
    machine.seed(s.seed)
    if plan.earlier is not None and plan.earlier.preprocessing is not None:
        steps = dataclasses.replace(plan.earlier.preprocessing, mirror=False)
        width = plan.architecture.features
        backbone = rebuild_backbone(s.backbone, width, steps, pretrained=s.pretrained, download=True)
    elif features is None:
        backbone = build_backbone(s.backbone, pretrained=s.pretrained, size=s.image_size)
    model, chosen = Embedder(plan.architecture, backbone, text).to(machine.device), {}
    if backbone is not None:
        backbone.precision = machine.precision
        features = features_of(backbone, plan.samples.names, machine)
    assert features is not None
    if plan.samples.features is None:
        plan = with_near_copies(plan, features)
    if backbone is not None:
        features = _mirrored_if_chosen(backbone, plan, features, machine)
        chosen = {"mirror": backbone.preprocessing.mirror} if s.mirror == AUTO else {}
    task, rows = (
        Task(plan, chosen, plan.samples.codes(), features, model, machine, custom_loss),
        plan.holdout.training,
    )
    if s.stepwise:
        task.start(rows)

    @torch.no_grad()
    def at_the_start() -> Tensor:
        centered = features[rows] - features[rows].mean(0)
        return model.head(centered.to(machine.device) + model.head.center).cpu()

    return dataclasses.replace(task, chosen=chosen | s.choices(at_the_start, task.codes[rows]))


def _mirrored_if_chosen(backbone: Backbone, plan: Plan, features: Tensor, machine: Machine) -> Tensor:
    """Also sets whether the backbone averages over mirror images."""
    mirror = plan.settings.mirror
    if mirror == AUTO:
        held = plan.holdout.validation
        if not plan.settings.stepwise:  # there, the held-out rows choose nothing
            held = some_rows(plan.samples.codes(), plan.holdout.training, _MIRROR_ROWS, plan.settings.seed)
        mirror = _mirror_helps(backbone, plan.samples.take(held), features[held], machine)
    backbone.preprocessing = dataclasses.replace(backbone.preprocessing, mirror=bool(mirror))
    return features_of(backbone, plan.samples.names, machine) if mirror else features


def _mirror_helps(backbone: Backbone, held: Samples, features: Tensor, machine: Machine) -> bool:
    """Mirroring helps with most photos, and harms where left and right differ. It also doubles the time."""
    backbone.preprocessing = dataclasses.replace(backbone.preprocessing, mirror=True)
    both = features_of(backbone, held.names, machine)
    without, with_it = (
        retrieval_scores(unit_length(one), held.labels)["map_at_r"] for one in (features, both)
    )
    return with_it > without + _WORTH_MIRRORING
