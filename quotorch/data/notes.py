"""What data may say of each sample beside its label. `Samples.notes` holds it as text, under these names.

id: the user's own id, or an image's relative path.
group: what it came from, such as a speaker, if a column was named for that.
row: its place in its table, from 0.
split: the part of divided data that it is in.
isquery, isgallery: its roles in a table of open-metric-learning.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch.data.cells import key_of
from quotorch.data.samples import PARTS, Samples, tidy

_YES, _NO = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no", "", "nan", "none")
_ALSO = "\n"  # joins the notes of an image that several rows list: no cell holds one


def relative_id(image: Path, folder: Path) -> str:
    return tidy((image.relative_to(folder) if image.is_relative_to(folder) else image).as_posix())


def merged(
    images: Sequence[Path], labels: Sequence[str], notes: Mapping[str, list[str]]
) -> tuple[list[tuple[Path, str]], dict[str, list[str]]]:
    """The labelled images and their notes. Rows with the same image, label and id are one sample."""
    rows: dict[tuple[Path, str, str], list[int]] = {}
    for row, key in enumerate(zip(images, labels, notes["id"], strict=True)):
        rows.setdefault(key, []).append(row)
    joined = {
        role: [_ALSO.join(dict.fromkeys(column[row] for row in same)) for same in rows.values()]
        for role, column in notes.items()
    }
    return [(image, label) for image, label, _ in rows], joined


def in_table_order(samples: Samples) -> Samples:
    """Images are sorted and merged when they are read, which this undoes."""
    if samples.kind != "images" or "row" not in samples.notes:
        return samples
    places = {int(row): at for at, note in enumerate(samples.notes["row"]) for row in note.split(_ALSO)}
    return samples.take(torch.tensor([places[row] for row in sorted(places)]))


def in_part(samples: Samples, part: str) -> Tensor:
    """Which samples are in the part "train" or "test". In undivided data, none is in either."""
    notes = samples.notes.get("split", [""] * len(samples))
    return torch.tensor([any(key_of(one) in PARTS[part] for one in note.split(_ALSO)) for note in notes])


def part_named(present: Collection[str], split: str, source: object) -> str:
    """Which of the values of a split column, as keys, is the part "train" or "test"."""
    for unknown in sorted(one for one in set(present) if not re.search("train|test|val|dev", one)):
        raise UserError(f"the split column of {source} has {unknown!r}, and not train, val or test")
    name = next((name for name in PARTS[split] if name in present), None)
    if name is None:
        raise UserError(f"{source} has no row whose split is {split}")
    return name


def only_part(samples: Samples, split: str, source: object) -> Samples:
    """The samples of one part, if a split column divides them."""
    if split == "all" or "split" not in samples.notes:
        return samples
    keys = list(map(key_of, samples.notes["split"]))
    name = part_named(keys, split, source)
    rows = [row for row, key in enumerate(keys) if key == name]
    numbered = replace(samples, notes={**samples.notes, "row": list(map(str, range(len(keys))))})
    return numbered.take(torch.tensor(rows))


def in_role(samples: Samples, role: str, source: object) -> Samples:
    """Those that a table marks for the role "query" or "gallery", or all if it has no such column."""
    if f"is{role}" not in samples.notes:
        return samples
    marks = [note.lower().split(_ALSO) for note in samples.notes[f"is{role}"]]
    for unknown in (one for mark in marks for one in mark if one not in (*_YES, *_NO)):
        raise UserError(f"the column is_{role} of {source} has {unknown!r}: give True or False")
    rows = [row for row, mark in enumerate(marks) if any(one in _YES for one in mark)]
    if not rows:
        raise UserError(f"no row that was read from {source} has True in the column is_{role}: see --split")
    return samples.take(torch.tensor(rows))
