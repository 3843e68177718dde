"""What data may say of each sample beside its label. `Samples.notes` holds it as text, under these names.

id: the user's own id, or an image's relative path.
row: its place in its table, from 0.
split: the part of divided data that it is in.
isquery, isgallery: its roles in a table of open-metric-learning.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from quotorch._errors import UserError
from quotorch.data.cells import key_of
from quotorch.data.columns import ROLE_HEADERS, Head
from quotorch.data.samples import PARTS, Samples, tidy

_ID_HEADERS = ("id", "ids", "uuid", "sku")
_YES, _NO = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no", "", "nan", "none")
_ALSO = "\n"  # joins the notes of an image that several rows list: no cell holds one


def note_columns(
    head: Head, id_column: str | None, taken: Sequence[str], usual: str | None = None
) -> dict[str, int]:
    """The place of each note that the table has. `taken` are the columns of the inputs and the labels.

    The ids are in `id_column`, or else in the `usual` one if the table has it, or else are guessed.
    """
    id_column = id_column or (usual if usual and head.places(usual) else None)
    places = {key_of(name): place for place, name in enumerate(head.names) if name not in taken}
    found = {role: places[role] for role in ("split", *ROLE_HEADERS) if role in places}
    if id_column is not None:
        return found | {"id": head.find(id_column, "--id-column")}
    named = [places[name] for name in _ID_HEADERS if name in places]
    distinct = [  # such as product_id, but not the user_id of several rows
        place
        for place in places.values()
        if re.search(r"[ _-](id|ID|Id)$|[a-z](Id|ID)$", head.names[place])
        and len(set(head.cells[place])) == len(head.cells[place])
    ]
    return found | ({"id": (named or distinct)[0]} if named or len(distinct) == 1 else {})


def numbered(count: int) -> dict[str, list[str]]:
    return {"row": list(map(str, range(count)))}


def relative_id(image: Path, folder: Path) -> str:
    return tidy((image.relative_to(folder) if image.is_relative_to(folder) else image).as_posix())


def merged(
    listed: Sequence[tuple[Path, str, dict[str, str]]],
) -> tuple[list[tuple[Path, str]], dict[str, list[str]]]:
    """The labelled images and their notes. Rows with the same image, label and id are one sample."""
    rows: dict[tuple[Path, str, str], list[dict[str, str]]] = {}
    for row, (image, label, notes) in enumerate(listed):
        rows.setdefault((image, label, notes["id"]), []).append(notes | {"row": str(row)})
    joined = {
        role: [_ALSO.join(dict.fromkeys(one[role] for one in same)) for same in rows.values()]
        for role in (*listed[0][2], "row")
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
