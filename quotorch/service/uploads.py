"""The samples of an upload that has been unpacked into a folder."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, RootModel

from quotorch._util.errors import UserError
from quotorch.data import Samples
from quotorch.data.arrays import naming_damage, read_arrays
from quotorch.data.folders import read_folder, unwrapped
from quotorch.data.samples import Columns
from quotorch.runs import storage
from quotorch.service.declared_sizes import ARRAYS
from quotorch.service.limits import LONGEST_MESSAGE, MEGABYTE, UNLIMITED, Limits, TooLargeError, at_most
from quotorch.service.tables import read_loose_files

# The client lists each image and its label in this file, so that any text can be a label.
LISTING = ".quotorch-labels.json"
TEXTS = ".quotorch-texts.json"
TABLE = ".quotorch-table"  # with its suffix, the name of a table that was sent as it is
COLUMNS = "quotorch_columns"  # the array or listing entry that says what table the samples came from
GROUPS = "quotorch_groups"  # the one that holds the groups of --group-column
ENTRY_BYTES = 1000  # of an archive's directory, or of the listing, for one file


class PackedTexts(BaseModel):
    texts: list[str]
    labels: list[str]
    columns: Columns | None
    groups: list[str] | None = None


def samples_in(folder: Path, settings: Mapping[str, Any], limits: Limits = UNLIMITED) -> Samples:
    """Tables of paths and published layouts are not read, as they could name any file of the server."""
    exact = bool(settings.get("exact_labels"))
    samples = _read(folder, Columns.named_in(settings), limits, exact_labels=exact)
    groups = samples.notes.get("group", [])
    if len(groups) != len(samples) * bool(settings.get("group_column")):
        raise UserError("the upload must have a group for each sample if group_column is set, and else none")
    # A file of a few bytes can repeat one long text in every row.
    texts = (
        *samples.labels,
        *(samples.groups or ()),
        *groups,
        *(() if samples.kind == "images" else samples.names),
    )
    at_most(limits.text, max(map(len, texts), default=0), "a text's length")
    at_most(limits.text_mb, sum(map(len, texts)) // 10**6, "the text, in millions of characters,")
    return samples.checked("the upload", labelled=True, exact_labels=exact)


def _read(folder: Path, columns: Columns, limits: Limits, *, exact_labels: bool) -> Samples:
    if (folder / ARRAYS).is_file():
        return _arrays(folder / ARRAYS, columns.group)
    if (folder / TEXTS).is_file():
        return _texts(folder / TEXTS, limits)
    if (folder / LISTING).is_file():
        return _listed(folder)
    files = list(islice((path for path in folder.rglob("*") if path.is_file()), 3))
    if len(files) == 1 and files[0].suffix.lower() == ".npz":
        raise UserError(f"{files[0]} is an archive already: send it as it is, and not in a zip")
    loose = read_loose_files(files, columns, limits)
    if loose is None and columns.names():
        raise UserError("the upload is no table, so it has no columns to name: drop the setting")
    return loose or read_folder(unwrapped(folder), "train", labelled=True, exact_labels=exact_labels)


def as_uploaded(message: object, folder: Path) -> str:
    """The message with the client's names for the files, and none of the server's."""
    text = str(message)[: 10 * LONGEST_MESSAGE]
    for name in (ARRAYS, TEXTS, f"{TABLE}.csv", f"{TABLE}.parquet"):
        text = text.replace(str(folder / name), "the upload")
    text = re.sub(re.escape(str(folder)) + r"([/\\]?)", lambda found: "" if found[1] else "the upload", text)
    return text[:LONGEST_MESSAGE]


def _arrays(path: Path, group: str | None) -> Samples:
    with naming_damage(path), np.load(path, allow_pickle=False) as arrays:
        text = str(arrays[COLUMNS]) if COLUMNS in arrays.files else None
        group = GROUPS if GROUPS in arrays.files else group
    return replace(read_arrays(path, labelled=True, group=group), columns=_columns(text, path))


def _columns(text: str | None, source: Path) -> Columns | None:
    return storage.parsed(text, RootModel[Columns], source).root if text else None


def _texts(path: Path, limits: Limits) -> Samples:
    at_most(limits.upload_mb, path.stat().st_size // MEGABYTE, "the texts' size in MB")
    packed = storage.read_json(path, PackedTexts)
    if len(packed.texts) != len(packed.labels):
        raise UserError(f"{path} must have one label for each text")
    at_most(limits.files, len(packed.texts), "the number of texts")
    notes = {"group": packed.groups} if packed.groups else {}
    return Samples(packed.texts, packed.labels, is_text=True, columns=packed.columns, notes=notes)


def _listed(folder: Path) -> Samples:
    files = {path.relative_to(folder).as_posix(): str(path) for path in folder.rglob("*") if path.is_file()}
    if (folder / LISTING).stat().st_size > ENTRY_BYTES * len(files):
        raise TooLargeError(f"the labels and names are longer than {ENTRY_BYTES} bytes an image")
    try:
        labels = json.loads((folder / LISTING).read_bytes())
        if not labels or not all(isinstance(label, str) for label in labels.values()):
            raise ValueError("labels must be text")
        columns = _columns(labels.pop(COLUMNS, None), folder / LISTING)
        groups = labels.pop(GROUPS, None)
        notes = {"group": RootModel[list[str]].model_validate_json(groups).root} if groups else {}
        return Samples([files[name] for name in labels], list(labels.values()), columns=columns, notes=notes)
    except (ValueError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(f"{LISTING} must map files of the archive to their labels: {error!r}") from error
