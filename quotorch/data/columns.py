"""Which column of a table holds the labels, which the ids, and which the samples themselves."""

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from quotorch._util.errors import UserError
from quotorch.data.cells import key_of
from quotorch.data.samples import PART_WORD, PARTS, Columns, is_image_name, some_of

LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "classid", "target", "intent", "y")
TEXT_HEADERS = ("text", "sentence", "utterance", "query", "question", "content", "document")
PATH_HEADERS = ("path", "filepath", "imagepath", "file", "filename", "image")
ID_HEADERS = ("id", "ids", "uuid", "sku")
ROLE_HEADERS = ("isquery", "isgallery")  # as in open-metric-learning's tables
_BOOKKEEPING = re.compile(
    r"(idx|index|row|rowid|key|split|fold|isquery|isgallery|unnamed\d*|(index)?level\d+|label(text|name|id))?"
)
_ID_WORDS = re.compile(
    r"(^|[ _-])(id|no|nr|num|number|index|idx)($|[ _.-])|(id|number|index)$", re.IGNORECASE
)
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
# Such as 1 234,5 or (1.5) or $12.10: refused when it is read.
_AS_PRINTED = re.compile(r"[-−+(]?[$€£¥₹]?\s?-?\d[\d.,'\s]*[$€£¥₹%]?[-)]?")
_ID_ENDING = re.compile(r"[ _-](id|ID|Id)$|[a-z](Id|ID)$")
_WRAPPING = re.compile(r"np\.\w+|array|tensor|dtype=[\w.]+")  # as Python prints arrays
TRUTHS = {"true": "1", "false": "0"}
_MANY_NUMBERS = 8  # so many columns of numbers are the features, whatever text stands beside them


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None or cell.lower() in TRUTHS


def entries_of(cell: str) -> list[str]:
    """The entries of a list that was written into one cell."""
    return re.findall(r"[^\s,;|\[\](){}]+", _WRAPPING.sub("", cell))


def is_vector(cell: str) -> bool:
    entries = entries_of(cell[:200])
    numbers = sum(map(is_number, entries))
    return numbers >= (2 if cell.endswith(("]", ")", "}")) else 4) and 4 * numbers >= 3 * len(entries)


@dataclass(frozen=True)
class Head:
    """The names of a table's columns, and the first cells of each, as text."""

    path: Path
    names: list[str]
    cells: list[list[str]]

    def find(self, name: str, option: str) -> int:
        places = self.places(name)
        if len(places) != 1:
            fault = f"{len(places)} columns" if places else "no column"
            raise UserError(f"{self.path} has {fault} {name!r} for {option}. Its columns are {self.listed()}")
        return places[0]

    def places(self, name: str) -> list[int]:
        """The columns of exactly this name, or else those that are spelled nearly like it."""
        return self._places.get((name, True)) or self._places.get((key_of(name), False), [])

    @functools.cached_property
    def _places(self) -> dict[tuple[str, bool], list[int]]:
        found: dict[tuple[str, bool], list[int]] = {}
        for place, name in enumerate(self.names):
            for key in {(name, True), (key_of(name), False)} - {("", False)}:
                found.setdefault(key, []).append(place)
        return found

    def listed(self, places: Sequence[int] | None = None) -> str:
        return some_of([repr(self.names[place]) for place in places or range(len(self.names))], 12)

    def mostly(self, place: int, test: Callable[[str], object]) -> bool:
        filled = [cell for cell in self.cells[place] if cell]
        return 2 * sum(bool(test(cell)) for cell in filled) > len(filled)


def choose_columns(head: Head, given: Columns, before: Columns, *, labelled: bool) -> Columns:
    """The columns' exact names: those that are `given`, or else a run's from `before`, or else a guess."""
    if not given.inputs() and before.inputs():
        missing = [name for name in before.inputs() if not head.places(name)]
        if not missing:
            given = replace(before, label=given.label, id=given.id, group=given.group)
        elif len(missing) < len(before.inputs()):
            raise UserError(f"{head.path} lacks columns that the run was trained on: {some_of(missing)}")
    if given.id is None and before.id is not None and head.places(before.id):
        given = replace(given, id=before.id)
    if given.group is None and labelled and before.group is not None and head.places(before.group):
        given = replace(given, group=before.group)
    group = given.group and head.names[head.find(given.group, "--group-column")]
    given = replace(given, group=group)
    if given.label is None and before.label is not None and head.places(before.label):
        given = replace(given, label=before.label)
    chosen = _named_inputs(head, given)
    if not chosen.inputs() and not replace(before, path=None).inputs():
        chosen = Columns(path=_guessed_path(head))
    label = choose_label(
        head,
        replace(chosen, label=given.label, id=given.id, group=group),
        labelled=labelled,
        inputs_known=bool(chosen.path),
    )
    if label is not None and head.names[label] in chosen.inputs():
        raise UserError(
            f"the column {head.names[label]!r} of {head.path} can't be both the label and an input"
        )
    if not chosen.inputs():
        chosen = _guessed_inputs(head, [place for place in _free(head, given) if place != label], before)
    if group is not None and group in (*chosen.inputs(), label is not None and head.names[label]):
        raise UserError(
            f"the column {group!r} of {head.path} can't be the group and also the label or an input"
        )
    return replace(chosen, label=None if label is None else head.names[label], group=group)


def choose_label(head: Head, known: Columns, *, labelled: bool, inputs_known: bool) -> int | None:
    """The column that is named, or has a label's name, or else the only one of words that repeat.

    If the samples are in other files, which is `inputs_known`, the only column that is left serves too.
    """
    if known.label is not None:
        return head.find(known.label, "--label-column")
    if labelled and len(head.places("label")) == 1:
        return head.places("label")[0]
    free = _free(head, known)
    discrete = [place for place in free if not any(map(_is_fraction, head.cells[place]))]
    named = [place for place in discrete if _sounds_like_a_label(head, place)]
    notes = set(note_columns(head, known, known.id, None).values())
    repeating = [
        place
        for place in discrete
        if 2 * len(set(head.cells[place])) <= len(head.cells[place])
        and place not in notes
        and key_of(head.names[place]) not in TEXT_HEADERS
        and not head.mostly(place, is_vector)
    ]
    candidates = [place for place in named if key_of(head.names[place]) == "label"] or named or repeating
    if len(candidates) == 1 and len(head.names) > 1 and (named or not head.mostly(candidates[0], is_number)):
        return candidates[0]
    left = [place for place in free if place not in notes and (head.names[place] or len(free) == 1)]
    if inputs_known and len(left) == 1:
        return left[0]
    if labelled:
        which = head.listed(candidates) if named else f"its columns: {head.listed()}"
        raise UserError(
            f"it is unclear which column of {head.path} has the labels. Give --label-column one of {which}"
        )
    return None


def note_columns(head: Head, taken: Columns, id_column: str | None, usual_ids: str | None) -> dict[str, int]:
    """The place of each of the notes in `notes.py` that the table has beside its inputs and its labels.

    The ids are in `id_column`, or else in `usual_ids` if the table has that, or else are guessed.
    """
    names = {taken.label, *taken.inputs()}
    places = {key_of(name): place for place, name in enumerate(head.names) if name not in names}
    found = {role: places[role] for role in ("split", *ROLE_HEADERS) if role in places}
    if taken.group is not None:
        found["group"] = head.find(taken.group, "--group-column")
    for place in places.values():  # such as `subset`
        cells = head.cells[place]
        are_parts = all(len(cell.split()) == 1 and PART_WORD.search(cell) for cell in cells)
        has_usual = any(key_of(cell) in (*PARTS["train"], *PARTS["test"]) for cell in cells)
        if are_parts and has_usual and not _sounds_like_a_label(head, place):
            found.setdefault("split", place)
    id_column = id_column or (usual_ids if usual_ids and head.places(usual_ids) else None)
    if id_column is not None:
        return found | {"id": head.find(id_column, "--id-column")}
    named = [places[name] for name in ID_HEADERS if name in places]
    distinct = [  # such as product_id, but not the user_id of several rows
        place
        for place in places.values()
        if _ID_ENDING.search(head.names[place]) and len(set(head.cells[place])) == len(head.cells[place])
    ]
    return found | ({"id": (named or distinct)[0]} if named or len(distinct) == 1 else {})


def _free(head: Head, known: Columns) -> list[int]:
    named = ((known.id, "--id-column"), (known.group, "--group-column"))
    taken = {*known.inputs(), *(head.names[head.find(name, option)] for name, option in named if name)}
    return [place for place, name in enumerate(head.names) if name not in taken and any(head.cells[place])]


def _guessed_path(head: Head) -> str | None:
    """The column that names images. A text that happens to end in ".png" is not enough."""
    places = [
        place
        for place, cells in enumerate(head.cells)
        if 2 * sum(map(is_image_name, cells)) >= max(1, len(cells))
        and key_of(head.names[place]) not in TEXT_HEADERS
    ]
    named = [place for name in PATH_HEADERS for place in places if key_of(head.names[place]) == name]
    if len(places) > 1 and not named:
        raise UserError(
            f"several columns of {head.path} name images: give --path-column one of {head.listed(places)}"
        )
    return head.names[(named or places)[0]] if places else None


def _named_inputs(head: Head, given: Columns) -> Columns:
    if given.path is not None:
        return Columns(path=head.names[head.find(given.path, "--path-column")])
    if given.text is not None:
        return Columns(text=head.names[head.find(given.text, "--text-column")])
    if given.embedding is not None:
        return Columns(embedding=head.names[head.find(given.embedding, "--embedding-column")])
    names: list[str] = []
    for pattern in given.features:
        starred = ".*".join(map(re.escape, pattern.split("*", 2)))
        matching = [
            name
            for place, name in enumerate(head.names if "*" in pattern else [])
            if re.fullmatch(starred, name)
            and name not in ("", given.label, given.id, given.group)
            and (given.label or not _sounds_like_a_label(head, place))
        ]
        names += matching or [head.names[head.find(pattern, "--feature-columns")]]
    return Columns(features=tuple(dict.fromkeys(names)))


def _guessed_inputs(head: Head, free: list[int], before: Columns) -> Columns:
    split = note_columns(head, replace(before, group=None), None, None).get("split")
    usable = [
        place
        for place in free
        if place != split and not _is_bookkeeping(head, place) and not _sounds_like_a_label(head, place)
    ]
    vectors = [place for place in usable if head.mostly(place, is_vector)]
    numbers = [
        place
        for place in usable
        if place not in vectors
        and head.mostly(place, lambda cell: is_number(cell) or _AS_PRINTED.fullmatch(cell))
    ]
    words = sorted({*usable} - {*numbers, *vectors})
    named_texts = [place for place in words if key_of(head.names[place]) in TEXT_HEADERS]
    if before.text is not None:  # the run reads nothing but text
        vectors, numbers = [], []
    # A list of whole numbers may as well be tokens, or a box.
    of_fractions = [place for place in vectors if any("." in cell for cell in head.cells[place])]
    if len(vectors) == 1 and len(numbers) < _MANY_NUMBERS and (of_fractions or len(usable) == 1):
        return Columns(embedding=head.names[vectors[0]])
    if not vectors and numbers and (len(numbers) >= _MANY_NUMBERS or not words):
        empty = [place for place, name in enumerate(head.names) if name and not any(head.cells[place])]
        unused = [
            place
            for place in sorted({*free, *empty} - {*numbers, split})
            if key_of(head.names[place]) not in ("", "id", "split", *ROLE_HEADERS)
        ]
        if unused:
            message = f"these columns of {head.path} are not taken as features: {head.listed(unused)}"
            warnings.warn(f"{message}. --feature-columns can change that", stacklevel=1)
        return Columns(features=tuple(head.names[place] for place in numbers))
    prose = [place for place in words if before.text is not None or head.mostly(place, _is_prose)]
    if not of_fractions and (len(named_texts) == 1 or (len(prose) == len(words) == 1 and not numbers)):
        return Columns(text=head.names[(named_texts or prose)[0]])
    if numbers and words and not vectors:
        example = next(filter(None, head.cells[words[0]]))[:40]
        raise UserError(
            f"{head.path} has words, such as {example!r}, in {head.listed(words)}, beside columns of "
            "numbers. Encode categories as numbers, as scikit-learn's OneHotEncoder does, or say which "
            "columns to read with --feature-columns or --text-column"
        )
    raise UserError(
        f"it is unclear which columns of {head.path} to read. Give --text-column, --embedding-column, "
        f"--feature-columns or --path-column. Its columns are {head.listed()}"
    )


def _sounds_like_a_label(head: Head, place: int) -> bool:
    key = key_of(head.names[place])
    is_coordinate = key == "y" and bool(head.places("x")) and head.mostly(head.places("x")[0], is_number)
    return key in LABEL_HEADERS and not is_coordinate and not any(map(_is_fraction, head.cells[place]))


def _is_bookkeeping(head: Head, place: int) -> bool:
    """Whether the column numbers or divides the rows, and so says nothing about a sample."""
    name, cells = head.names[place], head.cells[place]
    if key_of(name) in ID_HEADERS or _BOOKKEEPING.fullmatch(key_of(name)) or _ID_ENDING.search(name):
        return True
    if (
        len(cells) < 10
        or len(set(cells)) < len(cells)
        or not all(re.fullmatch(r"[0-9]{1,30}", cell) for cell in cells)
    ):
        return False
    return bool(_ID_WORDS.search(name)) or all(int(first) < int(second) for first, second in pairwise(cells))


def _is_prose(cell: str) -> bool:
    """Words, as against a file's name, an id or encoded numbers."""
    return (" " in cell or not cell.isascii()) and 2 * sum(map(str.isalpha, cell)) > len(cell)


def _is_fraction(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None and not float(cell.replace(",", ".")).is_integer()
