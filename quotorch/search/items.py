"""Embedded items: vectors with their ids, labels and names."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from quotorch.data import Samples
from quotorch.evaluation._nearest import ExactSearch


@dataclass(frozen=True)
class Items:
    """The arrays hold strings. Those from a file have a fixed width, which takes less memory than objects."""

    vectors: Tensor
    ids: np.ndarray
    labels: np.ndarray
    names: np.ndarray  # the images' paths, the texts, or what the rows of features are called
    numbered: bool = False  # whether some ids are only row numbers
    id_column: str | None = None  # that the ids came from
    model_is_known: bool = True  # an index file may not say which model embedded it

    @classmethod
    def of(cls, samples: Samples, vectors: Tensor) -> "Items":
        ids = samples.notes.get("id") or samples.notes.get("row") or list(map(str, range(len(samples))))
        labels, names = np.array(samples.labels, dtype=object), np.array(samples.names, dtype=object)
        return cls(
            vectors, np.array(ids, dtype=object), labels, names, "id" not in samples.notes, samples.id_column
        )

    @classmethod
    def joined(cls, parts: list["Items"]) -> "Items":
        return cls(
            torch.cat([part.vectors for part in parts]),
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.names for part in parts]),
            any(part.numbered for part in parts),
            next(filter(None, (part.id_column for part in parts)), None),
            all(part.model_is_known for part in parts if len(part)),
        )

    def __len__(self) -> int:
        return len(self.vectors)

    def take(self, rows: np.ndarray) -> "Items":
        """`rows` are numbers or a mask."""
        vectors = self.vectors[torch.from_numpy(rows)]
        return replace(
            self, vectors=vectors, ids=self.ids[rows], labels=self.labels[rows], names=self.names[rows]
        )

    def having(self, ids: set[str]) -> np.ndarray:
        return np.fromiter((one in ids for one in self.ids), bool, len(self))

    @functools.cached_property
    def search(self) -> ExactSearch:
        return ExactSearch(self.vectors)

    def described(self, row: int) -> dict[str, str]:
        return {"id": str(self.ids[row]), "path": str(self.names[row]), "label": str(self.labels[row])}

    def matches(self, distances: Tensor, rows: Tensor) -> list[list[dict[str, object]]]:
        return [
            [{**self.described(row), "distance": far} for far, row in zip(*pair, strict=True)]
            for pair in zip(distances.tolist(), rows.tolist(), strict=True)
        ]
