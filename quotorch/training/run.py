"""A run's folder. The order of its files is its state: run.json once begun, scores.json once finished."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch

from quotorch._errors import UserError
from quotorch.training import storage
from quotorch.training.backbones import build_backbone
from quotorch.training.images import Preprocessing
from quotorch.training.model import Architecture, Backbone, Embedder
from quotorch.training.settings import Settings

FORMAT_VERSION = 1
_LOCK = ".lock"


class Run:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.description = self.folder / "run.json"
        self.checkpoint = self.folder / "checkpoint.safetensors"
        self.weights = self.folder / "model.safetensors"
        self.report = self.folder / "report.html"
        self.scores = self.folder / "scores.json"
        self.ticket = self.folder / ".job.json"  # from a server's accepting the job until its files have come

    def finished_files(self) -> list[Path]:
        """In the order to write them."""
        return [self.description, self.weights, self.report, self.scores]

    def state(self) -> str:
        """``"new"``, ``"begun"`` (nothing worth keeping yet), ``"unfinished"`` or ``"finished"``."""
        if self.description.exists():
            self.describe()
            trained = self.checkpoint.exists() or self.weights.exists()
            return "finished" if self.scores.exists() else "unfinished" if trained else "begun"
        if self.folder.is_file() or any(not path.name.startswith(".") for path in self.folder.glob("*")):
            raise UserError(f"{self.folder} exists, and is no run: give --out a new or empty folder")
        return "new"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.folder / _LOCK).acquire(timeout=0)
        except filelock.Timeout as error:
            raise UserError(f"another process is training into {self.folder}") from error
        try:
            with held:
                yield
        except UserError:
            if self.state() == "begun":  # nothing was learned, and the user will change something
                for path in (self.description, self.folder / _LOCK):
                    path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    self.folder.rmdir()
            raise

    def begin(self, settings: Settings, model: Embedder, fingerprint: str) -> None:
        preprocessing = None if model.backbone is None else dataclasses.asdict(model.backbone.preprocessing)
        description = {
            "format_version": FORMAT_VERSION,
            "settings": settings.as_dict(),
            "architecture": dataclasses.asdict(model.architecture),
            "preprocessing": preprocessing,
            "data_fingerprint": fingerprint,
        }
        storage.write_json(self.description, description)

    def finish(self, model: Embedder, report: str, scores: dict[str, Any]) -> None:
        storage.write_tensors(self.weights, model.state_dict())
        storage.write_bytes(self.report, report.encode(errors="replace"))
        storage.write_json(self.scores, scores)
        self.checkpoint.unlink(missing_ok=True)

    def describe(self) -> dict[str, Any]:
        if not self.description.is_file():
            raise UserError(f"{self.folder} is no run: it has no run.json. `quotorch train` makes one")
        description = storage.read_json(self.description)
        keys = {"format_version", "settings", "architecture", "preprocessing", "data_fingerprint"}
        version = description.get("format_version") if isinstance(description, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{self.folder} has format {version}, from a newer quotorch: upgrade to read it")
        if version != FORMAT_VERSION or not keys <= description.keys():
            raise UserError(f"{self.description} is damaged, or not quotorch's")
        return description


def load(run: str | os.PathLike[str], *, device: torch.device | str = "cpu") -> Embedder:
    """The trained model of a run's folder, in evaluation mode. It needs no network."""
    folder = Run(run)
    description = folder.describe()
    if not folder.weights.exists():
        raise UserError(f"{folder.folder} has no weights yet: finish it with `quotorch train --resume`")
    weights, _ = storage.read_tensors(folder.weights)
    try:
        with torch.random.fork_rng(devices=[]):
            architecture, backbone = Architecture(**description["architecture"]), None
            if architecture.backbone is not None:
                preprocessing = Preprocessing(**description["preprocessing"])
                network, _ = build_backbone(architecture.backbone, pretrained=False, size=preprocessing.size)
                backbone = Backbone(network, preprocessing, pretrained=architecture.pretrained)
            model = Embedder(architecture, backbone)
        model.load_state_dict(weights)
    except (TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"the files of {folder.folder} don't fit each other: {error}") from error
    return model.to(device).eval()
