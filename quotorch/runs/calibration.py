"""calibration.safetensors: what `classify` needs to know how far new samples lie from the training data."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch.evaluation._nearest import SAME, ExactSearch
from quotorch.runs import storage
from quotorch.runs.formats import CalibrationNotes

MOST_PROBES = 4000
LOOKED_AT = 9  # neighbours, among which `near_copies` looks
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
    """Copies and variants of a query are passed over, so the queries may be items of the gallery."""
    distances, rows = search.nearest(queries, LOOKED_AT, beyond=SAME, progress=progress)
    nearest, found = distances[:, 0], gallery_codes[rows[:, 0]]
    margins = margins_of(search, gallery_codes, queries, nearest, found, beyond=SAME, progress=progress)
    first = near_copies(distances, gallery_codes[rows] == codes[:, None], queries.shape[1])
    some = nearest.isfinite()
    return Probes(distances.gather(1, first)[some, 0], margins[some], (found == codes)[some])


def near_copies(distances: Tensor, classmates: Tensor, width: int) -> Tensor:
    """How many of each query's nearest rows are only variants of it, as a column.

    They end where the distance doubles on the way to a classmate. In 8 dimensions, that is rare by chance.
    """
    jumps = distances[:, 1:] > 2 ** max(1, 8 / width) * distances[:, :-1]
    ends = (jumps & classmates[:, 1:] & distances[:, 1:].isfinite()) * torch.arange(1, distances.shape[1])
    return torch.nn.functional.pad(ends, (1, 0)).amax(1, keepdim=True)


def leave_one_out(search: ExactSearch, codes: Tensor, progress: bool = False) -> Probes:
    """Items that have a classmate search the others. A large gallery is sampled."""
    rows = sampled((codes.bincount()[codes] > 1).nonzero()[:, 0])
    return probe(search, codes, search.gallery[rows], codes[rows], progress)


def sampled(rows: Tensor, most: int = MOST_PROBES) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most]]


@dataclass(frozen=True)
class Calibration:
    held_out: Probes  # under the model before it was refitted
    trained_distances: Tensor  # of training samples to each other, under that same model
    training_embeddings: (
        Tensor  # the saved model's embeddings of some training samples, by which a gallery is known
    )
    notes: CalibrationNotes

    def write(self, path: Path) -> None:
        tensors = {"trained_distances": self.trained_distances, "witnesses": self.training_embeddings.half()}
        storage.write_tensors(path, dataclasses.asdict(self.held_out) | tensors, self.notes)

    @classmethod
    def read(cls, path: Path, dim: int) -> "Calibration":
        tensors, text = storage.read_tensors(path)
        notes = storage.parsed(text, CalibrationNotes, path)
        try:
            trained, training_embeddings = tensors.pop("trained_distances"), tensors.pop("witnesses")
            held_out = Probes(**tensors)
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged: it lacks an array") from error
        if training_embeddings.shape[1:] != (dim,):
            raise UserError(f"{path} belongs to another run: its embeddings have another width")
        return cls(held_out, trained, training_embeddings.float(), notes)
