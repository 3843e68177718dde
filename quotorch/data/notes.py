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


def note_columns(head: Head, id_column: str | None, taken: Sequence[str]) -> dict[str, int]:
    """The place of each note that the table has. `taken` are the columns of the inputs and the labels."""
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


def merged(listed: Sequence[tuple[Path, dict[str, str]]]) -> tuple[list[Path], dict[str, list[str]]]:
    """The images and their notes. Rows that list the same image under the same id are one sample."""
    rows: dict[tuple[Path, str], list[dict[str, str]]] = {}
    for image, notes in listed:
        rows.setdefault((image, notes["id"]), []).append(notes)
    joined = {
        role: [_ALSO.join(dict.fromkeys(one[role] for one in same)) for same in rows.values()]
        for role in listed[0][1]
    }
    return [image for image, _ in rows], joined | numbered(len(rows))


def in_table_order(samples: Samples) -> Samples:
    """Images are sorted when they are read, which this undoes."""
    if samples.kind != "images" or "row" not in samples.notes:
        return samples
    return samples.take(torch.tensor(list(map(int, samples.notes["row"]))).argsort())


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
