"""All that training needs to go on after an epoch, as one safetensors file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quotorch._errors import UserError
from quotorch.runs import storage
from quotorch.runs.formats import CheckpointNotes, Pick

Saved = tuple[dict[str, Tensor], CheckpointNotes]


def read(path: Path) -> Saved | None:
    if not path.exists():
        return None
    tensors, notes = storage.read_tensors(path)
    return tensors, storage.parsed(notes, CheckpointNotes, path)


def snapshot(module: torch.nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in module.state_dict().items()}


@dataclass
class Training:
    objective: torch.nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    history: list[dict[str, Any]]
    picks: list[Pick] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)

    def keep_as_best(self) -> None:
        self.best = snapshot(self.objective)

    def return_to_best(self) -> None:
        self.objective.load_state_dict(self.best)

    def save(self, path: Path) -> None:
        parts = {"last": self.objective.state_dict(), "best": self.best}
        parts |= {f"optimizer{index}": state for index, state in self.optimizer.state_dict()["state"].items()}
        tensors = {f"{part}/{name}": value for part, one in parts.items() for name, value in one.items()}
        notes = CheckpointNotes(history=self.history, picks=self.picks, scaler=self.scaler.state_dict())
        storage.write_tensors(
            path, {key: value for key, value in tensors.items() if value is not None}, notes
        )

    def restore(self, saved: Saved | None) -> bool:
        if saved is None:
            return False
        tensors, notes = saved
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = tensor
        try:
            self.objective.load_state_dict(parts.pop("last"))
        except (KeyError, RuntimeError) as error:
            raise UserError(f"the checkpoint is of another model or loss: {error}") from error
        self.best = parts.pop("best")
        state = {int(part.removeprefix("optimizer")): values for part, values in parts.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        if notes.scaler:
            self.scaler.load_state_dict(notes.scaler)
        self.history[:], self.picks[:] = notes.history, notes.picks
        return True
