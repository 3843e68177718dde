"""The JSON files of a run's folder. Each is written from one of these models, and read through it."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from quotorch.data.images import Preprocessing
from quotorch.models.embedder import Architecture, Embedder

FORMAT_VERSION = 1


class Versioned(BaseModel):
    format_version: int = Field(default=FORMAT_VERSION, ge=1)


class StoredPlan(Versioned):
    """plan.json: what was decided before any feature was computed. Some settings may be "auto"."""

    settings: dict[str, Any]
    data_fingerprint: str


class Description(StoredPlan):
    """run.json: the settings with a value chosen for each "auto", and what it takes to rebuild the model."""

    architecture: Architecture
    preprocessing: Preprocessing | None

    @classmethod
    def of(cls, model: Embedder, settings: dict[str, Any], fingerprint: str) -> "Description":
        return cls(
            settings=settings,
            data_fingerprint=fingerprint,
            architecture=model.architecture,
            preprocessing=None if model.backbone is None else model.backbone.preprocessing,
        )


class Part(BaseModel):
    samples: int
    classes: int


class Summary(Versioned):
    """scores.json, which is also what `train` returns."""

    features: int
    dim: int
    held_out: Literal["classes", "samples", "nothing"]
    training: Part
    validation: Part
    scores: dict[Literal["untrained", "pca", "trained"], dict[str, Any]] = Field(min_length=3)
    criterion: str  # the score that picked the best epoch
    helped: bool
    best_epoch: int
    kept_before_switch: bool
    refit: bool
    history: list[dict[str, Any]]  # each epoch's loss and scores, from epoch 0, the start


class CheckpointNotes(BaseModel):
    """What a checkpoint holds beside its tensors."""

    history: list[dict[str, Any]]
    scaler: dict[str, Any]


class Ticket(BaseModel):
    """.job.json: the job on a server whose files this folder is waiting for."""

    server: str
    job: str
    data_fingerprint: str
