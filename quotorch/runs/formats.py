"""The JSON files of a run's folder. Each is written from one of these models, and read through it."""

import math
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from quotorch._util.magnitudes import range_of
from quotorch.data.images import Preprocessing
from quotorch.data.samples import Columns, Samples
from quotorch.models.embedder import Architecture, Embedder
from quotorch.models.names import LEAST_IMAGE_SIZE
from quotorch.models.text import TextEncoder

FORMAT_VERSION = 1
Precision = Literal["float32", "bfloat16", "float16"]


class Versioned(BaseModel):
    format_version: int = Field(default=FORMAT_VERSION, ge=1)


class StoredPlan(Versioned):
    """plan.json: what was decided before any feature was computed. Some settings may be "auto"."""

    settings: dict[str, Any]
    data_fingerprint: str
    numeric_order: bool = False  # whether labels that are all integers are ordered by value, and not as text
    split_version: int = 1  # of the random hold-out, which a resumed run must draw again


class Description(StoredPlan):
    """run.json: the settings with a value chosen for each "auto", and what it takes to rebuild the model."""

    architecture: Architecture
    preprocessing: Preprocessing | None
    text: TextEncoder | None = None
    columns: Columns | None = None  # those of the table that was trained on
    feature_range: tuple[list[float], list[float]] | None = None  # each column's least and greatest value
    precision: Precision | None = None  # that the backbone computed in

    @field_validator("preprocessing")
    @classmethod
    def _is_possible(cls, steps: Preprocessing | None, info: ValidationInfo) -> Preprocessing | None:
        if steps is not None:
            least = LEAST_IMAGE_SIZE.get(getattr(info.data.get("architecture"), "backbone", ""), 1)
            if steps.size < least or not 0 < steps.crop <= 1:
                raise ValueError(f"size must be at least {least}, and crop above 0 and at most 1")
            numbers = (*steps.mean, *steps.std)
            if (len(steps.mean), len(steps.std)) != (3, 3) or not all(map(math.isfinite, numbers)):
                raise ValueError("mean and std must be three finite numbers each")
            if min(steps.std) <= 0:
                raise ValueError("std must be above 0")
        return steps

    def trained_columns(self) -> Columns:
        """The columns of the table that it was trained on, which other tables are likely to have too."""
        columns = replace(
            self.columns or Columns.named_in(self.settings), group=self.settings.get("group_column")
        )
        return replace(columns, text="text") if self.text and not columns.inputs() else columns

    @classmethod
    def of(
        cls, model: Embedder, settings: dict[str, Any], fingerprint: str, samples: Samples
    ) -> "Description":
        return cls(
            settings=settings,
            data_fingerprint=fingerprint,
            numeric_order=samples.numeric_order,
            split_version=samples.split_version,
            architecture=model.architecture,
            text=model.text,
            columns=samples.columns,
            feature_range=None if samples.features is None else range_of(samples.features),
            preprocessing=None if model.backbone is None else model.backbone.preprocessing,
            precision=precision_of(model),
        )


def precision_of(model: Embedder) -> Any:
    return None if model.backbone is None else str(model.backbone.precision).removeprefix("torch.")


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
    unscaled_map_at_r: float | None = None  # of the untrained features, if they count without length one
    gain: dict[Literal["map_at_r"], list[float]] | None = None  # its 95 % interval, if it can be told
    helped: bool
    best_epoch: int
    kept_before_switch: bool = False
    refit: bool
    history: list[dict[str, Any]]  # each epoch's loss and scores, from epoch 0, the start
    chosen: dict[str, Any] | None = None  # the settings that the method "learner" chose
    trials: list[dict[str, Any]] = []  # and all that it tried


class Pick(BaseModel):
    """The best epoch so far for one half of the held-out rows."""

    score: float
    other_half: list[float]  # the average precision of each of that half's queries at this epoch


class CheckpointNotes(BaseModel):
    """What a checkpoint holds beside its tensors."""

    history: list[dict[str, Any]]
    scaler: dict[str, Any]
    picks: list[Pick] = []
    counters: dict[str, dict[str, bool | int]] = {}


class CalibrationNotes(BaseModel):
    """What calibration.safetensors holds beside its tensors."""

    held_out: Literal["classes", "samples"]
    trained_on: int = Field(ge=1)  # how many samples the saved model has seen


class Ticket(BaseModel):
    """.job.json: the job on a server whose files this folder is waiting for."""

    server: str
    job: str
    data_fingerprint: str
