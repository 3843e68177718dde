"""calibration.safetensors: what `classify` needs to know how far new samples lie from the training data."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quotorch._errors import UserError
from quotorch.evaluation._nearest import SAME, ExactSearch
from quotorch.runs import storage
from quotorch.runs.formats import CalibrationNotes

MOST_PROBES = 4000
_LARGEST_MARGIN = 2.0  # between embeddings of length one


@dataclass(frozen=True)
class Probes:
    """How some samples of known classes fared when they searched a gallery."""

    distances: Tensor  # to the nearest item
    margins: Tensor  # how much further the nearest item of any other class than that item's was
    right: Tensor  # whether the nearest item had the sample's class


def margins_of(
    search: ExactSearch,
    gallery_codes: Tensor,
    queries: Tensor,
    distances: Tensor,
    found: Tensor,
    *,
    beyond: float = 0.0,
    progress: bool = False,
) -> Tensor:
    """`found` is the class of each query's nearest item, and `distances` its distance."""
    rivals, _ = search.nearest(queries, 1, apart=(found, gallery_codes), beyond=beyond, progress=progress)
    return (rivals[:, 0] - distances).clamp(0, _LARGEST_MARGIN)


def probe(
    search: ExactSearch, gallery_codes: Tensor, queries: Tensor, codes: Tensor, progress: bool
) -> Probes:
    """Copies of a query are passed over, so the queries may be items of the gallery."""
    distances, rows = (one[:, 0] for one in search.nearest(queries, 1, beyond=SAME, progress=progress))
    found, some = gallery_codes[rows], distances.isfinite()
    margins = margins_of(search, gallery_codes, queries, distances, found, beyond=SAME, progress=progress)
    return Probes(distances[some], margins[some], (found == codes)[some])


def probe_itself(search: ExactSearch, codes: Tensor, progress: bool = False) -> Probes:
    """Items that have a classmate search the others. A large gallery is sampled."""
    rows = sampled((codes.bincount()[codes] > 1).nonzero()[:, 0])
    return probe(search, codes, search.gallery[rows], codes[rows], progress)


def sampled(rows: Tensor, most: int = MOST_PROBES) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most]]


@dataclass(frozen=True)
class Calibration:
    held_out: Probes  # under the model before it was refitted
    trained_distances: Tensor  # of training samples to each other, under that same model
    witnesses: Tensor  # the saved model's embeddings of some training samples, by which a gallery is known
    notes: CalibrationNotes

    def write(self, path: Path) -> None:
        tensors = {"trained_distances": self.trained_distances, "witnesses": self.witnesses.half()}
        storage.write_tensors(path, dataclasses.asdict(self.held_out) | tensors, self.notes)

    @classmethod
    def read(cls, path: Path, dim: int) -> "Calibration":
        tensors, text = storage.read_tensors(path)
        notes = storage.parsed(text, CalibrationNotes, path)
        try:
            trained, witnesses = tensors.pop("trained_distances"), tensors.pop("witnesses")
            held_out = Probes(**tensors)
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged: it lacks an array") from error
        if witnesses.shape[1:] != (dim,):
            raise UserError(f"{path} belongs to another run: its embeddings have another width")
        return cls(held_out, trained, witnesses.float(), notes)
