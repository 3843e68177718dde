"""All that training needs to go on after an epoch, as one safetensors file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quotorch._util.errors import UserError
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


def counters_of(module: torch.nn.Module) -> dict[str, dict[str, bool | int]]:
    """What a foreign loss keeps outside its state dict, such as how full its memory of batches is."""
    return {
        path: {
            name: value
            for name, value in vars(part).items()
            if type(value) in (bool, int) and name != "training"
        }
        for path, part in module.named_modules()
        if any(True for _ in part.buffers(recurse=False))
        and not type(part).__module__.startswith(("torch.", "quotorch.", "timm."))
    }


def set_counters(module: torch.nn.Module, counters: dict[str, dict[str, bool | int]]) -> None:
    for path, values in counters.items():
        vars(module.get_submodule(path)).update(values)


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
        notes = CheckpointNotes(
            history=self.history,
            picks=self.picks,
            scaler=self.scaler.state_dict(),
            counters=counters_of(self.objective),
        )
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
            set_counters(self.objective, notes.counters)
            self.best = parts.pop("best")
            state = {int(part.removeprefix("optimizer")): values for part, values in parts.items()}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        except (KeyError, RuntimeError, ValueError, AttributeError) as error:
            raise UserError(
                f"checkpoint.safetensors is damaged, or of another model or loss: {error}"
            ) from error
        if notes.scaler:
            self.scaler.load_state_dict(notes.scaler)
        self.history[:], self.picks[:] = notes.history, notes.picks
        return True
