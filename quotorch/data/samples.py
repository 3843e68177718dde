"""A data set in memory: paths or features, and labels."""

import hashlib
import json
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from quotorch._labels import encode_labels

IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png bmp gif tif tiff webp avif ppm pgm pbm".split()  # noqa: SIM905
)
# What people call the parts of divided data.
PARTS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def tidy(name: str) -> str:
    """Spell accents in one way, because macOS stores them differently from other systems."""
    return unicodedata.normalize("NFC", name)


def some_of(names: Sequence[object], most: int = 3) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


@dataclass(frozen=True)
class Samples:
    names: list[str]  # the images' paths, or what the rows of features are called
    labels: list[str]  # empty strings where there are none
    features: Tensor | None = None
    groups: list[str] | None = None  # each sample's ready-made group

    @classmethod
    def of_images(cls, labelled: Iterable[tuple[Path | str, str]]) -> "Samples":
        """The images are sorted, so that a folder and a table of the same images train alike."""
        pairs = [(str(path), tidy(label)) for path, label in labelled]
        pairs.sort(key=lambda pair: (pair[1], tidy(pair[0]).casefold(), pair[0]))
        return cls([path for path, _ in pairs], [label for _, label in pairs])

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: Tensor) -> "Samples":
        def picked(column: list[str]) -> list[str]:
            return [column[row] for row in rows.tolist()]

        features = None if self.features is None else self.features[rows]
        return Samples(picked(self.names), picked(self.labels), features, self.groups and picked(self.groups))

    def without_features(self) -> "Samples":
        """For work on the labels alone, in which `take` would copy the features for nothing."""
        return replace(self, features=None)

    def codes(self) -> Tensor:
        """Each sample's class as a number, counted from 0 in the sorted order of the labels."""
        return encode_labels(self.labels)[1][0]

    def paired(self) -> "Samples":
        """Without the classes of one sample."""
        codes = self.codes()
        return self.take((codes.bincount()[codes] > 1).nonzero()[:, 0])

    def fingerprint(self) -> str:
        """A digest that changes when the samples do, but not when their folder is moved."""
        digest = hashlib.sha256(json.dumps(self.labels + (self.groups or [])).encode())
        if self.features is None:
            files = [(tidy(path.name), path.stat().st_size) for path in map(Path, self.names)]
            digest.update(json.dumps(files).encode())
        else:
            digest.update(self.features.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
