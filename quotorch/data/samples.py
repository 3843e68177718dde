"""A data set in memory: image files, texts or features, and their labels."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch._util.labels import encode_labels, in_numeric_order
from quotorch.data.labels import checked_labels, checked_names

IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png bmp gif tif tiff webp avif ppm pgm pbm".split()  # noqa: SIM905
)
# What people call the parts of divided data.
PARTS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
# The same within a longer name, such as `public_test`, `myTrain` or `fold2`.
PART_WORD = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:train(?:ing|[-_ ]?val)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|hold[-_]?out|unseen"
    r"|quer(?:y|ies)|gallery|probes?|(?:fold|split)[-_ ]?\d+)(?=sets?|data|images|[^a-z]|$)"
)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def tidy(name: str) -> str:
    """Spell accents in one way, because macOS stores them differently from other systems."""
    return unicodedata.normalize("NFC", name)


def some_of(names: Sequence[object], most: int = 3) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


@dataclass(frozen=True)
class Columns:
    """Which columns of a table hold what, by their names. What is left empty is guessed."""

    label: str | None = None
    path: str | None = None
    text: str | None = None
    embedding: str | None = None
    features: tuple[str, ...] = ()
    id: str | None = None
    group: str | None = None

    @classmethod
    def named_in(cls, settings: Mapping[str, Any]) -> "Columns":
        """From the options `label_column` and the like."""
        label, path, text, embedding = (
            settings.get(f"{role}_column") for role in ("label", "path", "text", "embedding")
        )
        listed = settings.get("feature_columns") or ""
        features = tuple(
            filter(None, map(str.strip, listed.split(",") if isinstance(listed, str) else listed))
        )
        if sum(map(bool, (path, text, embedding, features))) > 1:
            raise UserError(
                "give only one of --text-column, --embedding-column, --feature-columns and --path-column"
            )
        return cls(
            label, path, text, embedding, features, settings.get("id_column"), settings.get("group_column")
        )

    def inputs(self) -> list[str]:
        """The columns that hold the samples, or their files."""
        return [name for name in (self.path, self.text, self.embedding, *self.features) if name is not None]

    def names(self) -> list[str]:
        return list(filter(None, (self.label, *self.inputs(), self.id, self.group)))


GUESSED = Columns()


@dataclass(frozen=True)
class Samples:
    names: list[str]  # the images' paths, the texts, or what the rows of features are called
    labels: list[str]  # empty strings where there are none
    features: Tensor | None = None
    groups: list[str] | None = None  # each sample's ready-made group
    is_text: bool = False
    columns: Columns | None = None  # those of the table that it was read from
    notes: Mapping[str, list[str]] = field(default_factory=dict)  # more about each sample: see notes.py
    id_column: str | None = None
    numeric_order: bool = True  # these two are as in `StoredPlan`
    split_version: int = 2

    @property
    def kind(self) -> Literal["images", "text", "features"]:
        return "text" if self.is_text else "images" if self.features is None else "features"

    @classmethod
    def of_images(
        cls, labelled: Iterable[tuple[Path | str, str]], notes: Mapping[str, list[str]] | None = None
    ) -> "Samples":
        """The images are sorted, so that a folder and a table of the same images train alike."""
        pairs = [(str(path), tidy(label)) for path, label in labelled]
        keys = [(label, tidy(path).casefold(), path) for path, label in pairs]
        samples = cls([path for path, _ in pairs], [label for _, label in pairs], notes=notes or {})
        return samples.take(torch.tensor(sorted(range(len(keys)), key=keys.__getitem__), dtype=torch.long))

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: Tensor) -> "Samples":
        def picked(column: list[str]) -> list[str]:
            return [column[row] for row in rows.tolist()]

        features = None if self.features is None else self.features[rows]
        return replace(
            self,
            names=picked(self.names),
            labels=picked(self.labels),
            features=features,
            groups=self.groups and picked(self.groups),
            notes={name: picked(column) for name, column in self.notes.items()},
        )

    def checked(self, source: object, *, labelled: bool, exact_labels: bool) -> "Samples":
        """With the labels and the ids as `labels.py` takes them. `source` names the data in an error."""

        def where(row: int) -> str:
            return self.names[row] if self.kind == "images" else f"{source}, row {row}"

        labels = checked_labels(self.labels, where, required=labelled, exact=exact_labels)
        names = {
            role: checked_names(self.notes[role], role, where)
            for role in ("id", "group")
            if role in self.notes
        }
        return replace(self, labels=labels, notes={**self.notes, **names})

    def for_training(self) -> "Samples":
        """Without the notes that training has no use for."""
        return replace(self, notes={role: column for role, column in self.notes.items() if role == "group"})

    def group_numbers(self) -> Tensor | None:
        groups = self.notes.get("group")
        if groups is not None and "" in groups:
            raise UserError(
                f"{self.names[groups.index('')][:80]} has no group: give it one, or a name of its own"
            )
        return None if groups is None else encode_labels(groups)[1][0]

    def without_features(self) -> "Samples":
        """For work on the labels alone, in which `take` would copy the features for nothing."""
        return replace(self, features=None)

    def codes(self) -> Tensor:
        """Each sample's class as a number, counted from 0 in the sorted order of the labels."""
        classes, (codes,) = encode_labels(self.labels)
        return in_numeric_order(classes, codes) if self.numeric_order else codes

    def paired(self) -> "Samples":
        """Without the classes of one sample."""
        codes = self.codes()
        return self.take((codes.bincount()[codes] > 1).nonzero()[:, 0])

    def digests(self) -> Tensor:
        """A number for each sample's content, by which it is known again in other data."""
        contents: Iterable[bytes]
        if self.features is not None:
            contents = (row.tobytes() for row in self.features.numpy())
        elif self.is_text:
            contents = (text.encode(errors="surrogatepass") for text in self.names)
        else:
            contents = (Path(path).read_bytes() for path in self.names)
        numbers = [int.from_bytes(hashlib.sha256(one).digest()[:7], "big") for one in contents]
        return torch.tensor(numbers, dtype=torch.long)

    def fingerprint(self) -> str:
        """A digest that changes when the samples do, but not when their folder is moved."""
        digest = hashlib.sha256(
            json.dumps(self.labels + (self.groups or []) + self.notes.get("group", [])).encode()
        )
        if self.is_text:
            digest.update(json.dumps(self.names).encode())
        elif self.features is None:
            files = [(tidy(path.name), path.stat().st_size) for path in map(Path, self.names)]
            digest.update(json.dumps(files).encode())
        else:
            digest.update(self.features.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
