"""A run's folder. A run has begun once plan.json exists, and is unfinished until scores.json exists."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypeVar

import filelock
import torch

from quotorch._torch.default_device import cpu_by_default
from quotorch._util.errors import UserError
from quotorch._util.files import SCRATCH_PATTERN, write_bytes
from quotorch.data import Samples
from quotorch.models.backbones import rebuild_backbone
from quotorch.models.embedder import Embedder
from quotorch.runs import storage
from quotorch.runs.calibration import Calibration
from quotorch.runs.formats import FORMAT_VERSION, Description, StoredPlan, Summary, Ticket, Versioned

Format = TypeVar("Format", bound=Versioned)
LOCK = ".lock"


class Run:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.plan = self.folder / "plan.json"  # older runs have none: their run.json says the same
        self.description = self.folder / "run.json"
        self.checkpoint = self.folder / "checkpoint.safetensors"
        self.weights = self.folder / "model.safetensors"
        self.calibration = self.folder / "calibration.safetensors"  # only a run that held data out has one
        self.trained_on = self.folder / "trained_on.safetensors"  # older runs have none
        self.report = self.folder / "report.html"
        self.scores = self.folder / "scores.json"
        self.ticket = self.folder / ".job.json"  # there while a server trains for this folder

    def finished_files(self) -> list[Path]:
        """The files of a finished run, in the order in which they must be written."""
        return [
            self.plan,
            self.description,
            self.weights,
            self.calibration,
            self.trained_on,
            self.report,
            self.scores,
        ]

    def optional_files(self) -> list[Path]:
        return [self.plan, self.calibration, self.trained_on]

    def state(self) -> Literal["new", "begun", "unfinished", "finished"]:
        """A "begun" run has settings, but no checkpoint or weights, and so may be overwritten."""
        if self._begun_with() is not None:
            trained = self.checkpoint.exists() or self.weights.exists()
            return "finished" if self.scores.exists() else "unfinished" if trained else "begun"
        if self.folder.is_file() or any(not path.name.startswith(".") for path in self.folder.glob("*")):
            raise UserError(f"{self.folder} exists, and is no run: give --out a new or empty folder")
        return "new"

    def to_resume(self, resume: bool) -> StoredPlan | None:
        """What to go on with, or None if training starts anew. It refuses to start over another run."""
        if self.ticket.exists():
            server = storage.read_json(self.ticket, Ticket).server
            raise UserError(
                f"{self.folder} is waiting for a job: add --resume --server {server}, "
                "or give --out another folder"
            )
        state = self.state()
        if resume:
            return self._begun_with()
        if state == "finished":
            raise UserError(f"{self.folder} is a finished run: give --out another folder, or delete this one")
        if state == "unfinished":
            raise UserError(f"{self.folder} is an unfinished run: add --resume, or give --out another folder")
        return None

    def check_same_data(self, fingerprint: str, samples: Samples) -> None:
        if samples.fingerprint() != fingerprint:
            raise UserError(
                f"{self.folder} was begun on other data: restore that, or give --out another folder"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.folder / LOCK).acquire(timeout=0)
        except filelock.Timeout as error:
            raise UserError(f"another process is training into {self.folder}") from error
        try:
            with held:
                for leftover in self.folder.glob(SCRATCH_PATTERN):  # of a process that was killed
                    leftover.unlink()
                yield
        except UserError:
            if self.state() == "begun":  # nothing was learned, and the user will change something
                for path in (self.description, self.plan, self.folder / LOCK):
                    path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    self.folder.rmdir()
            raise

    def begin(self, plan: StoredPlan) -> None:
        self.description.unlink(missing_ok=True)  # of an earlier try that never got to train
        storage.write_json(self.plan, plan)

    def record(self, description: Description) -> None:
        storage.write_json(self.description, description)

    def keep(self, model: Embedder, calibration: Calibration | None, digests: torch.Tensor) -> None:
        """`digests` are those of the samples that the model was trained on."""
        storage.write_tensors(self.trained_on, {"digests": digests.unique()})
        storage.write_tensors(self.weights, model.state_dict())
        if calibration is not None:
            calibration.write(self.calibration)

    def training_digests(self) -> torch.Tensor | None:
        return storage.read_tensors(self.trained_on)[0].get("digests") if self.trained_on.exists() else None

    def finish(self, report: str, summary: Summary) -> None:
        write_bytes(self.report, report.encode(errors="replace"))
        storage.write_json(self.scores, summary)
        self.checkpoint.unlink(missing_ok=True)

    def describe(self) -> Description:
        if self.description.is_file():
            return self._read(self.description, Description)
        if self.plan.is_file():
            raise self.lacks_weights()
        raise UserError(f"{self.folder} is no run: it has no run.json. `quotorch train` makes one")

    def summary(self) -> Summary:
        return self._read(self.scores, Summary)

    def checked_summary(self) -> Summary:
        """The scores of a finished run, unless the model that they speak of is damaged."""
        if not self.weights.exists():
            raise UserError(f"{self.weights} is missing: restore it, or train again into another folder")
        for path in filter(Path.exists, (self.weights, self.calibration)):
            storage.read_tensors(path)
        return self.summary()

    def lacks_weights(self) -> UserError:
        return UserError(f"{self.folder} has no weights yet: finish it with `quotorch train --resume`")

    def _begun_with(self) -> StoredPlan | None:
        """Prefer run.json to plan.json, so that a resumed run keeps what was chosen for each "auto"."""
        if self.description.exists():
            return self.describe()
        return self._read(self.plan, StoredPlan) if self.plan.exists() else None

    def _read(self, path: Path, model: type[Format]) -> Format:
        version = storage.read_json(path, Versioned).format_version
        if version > FORMAT_VERSION:
            raise UserError(f"{self.folder} has format {version}, from a newer quotorch: upgrade to read it")
        return storage.read_json(path, model)


@cpu_by_default()
def load(run: str | os.PathLike[str], *, device: torch.device | str = "cpu") -> Embedder:
    """Load the model that `train` saved. Nothing is downloaded, except a text model on its first use.

    Args:
        run: The run's folder.
        device: Where to put the model.

    Returns:
        A torch module in evaluation mode. Its `embed` takes image files, PIL images, texts or features.
    """
    folder = Run(run)
    description = folder.describe()
    if not folder.weights.exists():
        raise folder.lacks_weights()
    weights, _ = storage.read_tensors(folder.weights)
    architecture, steps = description.architecture, description.preprocessing
    try:
        with torch.random.fork_rng(devices=[]):
            backbone = None
            if architecture.backbone is not None and steps is not None:
                backbone = rebuild_backbone(
                    architecture.backbone,
                    architecture.features,
                    steps,
                    pretrained=architecture.pretrained,
                    download=False,
                )
            columns = description.trained_columns().features
            model = Embedder(architecture, backbone, description.text, columns, description.feature_range)
        model.load_state_dict(weights)
    except UserError:
        raise
    except (TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{folder.description} and {folder.weights.name} don't fit each other: {error}"
        ) from error
    return model.to(device).eval()
