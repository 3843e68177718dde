"""Which column of a table holds the labels, and which the text, the embeddings or the features."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from quotorch._errors import UserError
from quotorch.data.cells import key_of
from quotorch.data.samples import PARTS, Columns, some_of

LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "classid", "target", "intent", "y")
TEXT_HEADERS = ("text", "sentence", "utterance", "query", "question", "content", "document")
ROLE_HEADERS = ("isquery", "isgallery")  # as in open-metric-learning's tables
_BOOKKEEPING = re.compile(
    r"(id|idx|index|row|rowid|key|uuid|split|fold|isquery|isgallery|unnamed\d*|(index)?level\d+|label(text|name|id))?"
)
_ID_WORDS = re.compile(
    r"(^|[ _-])(id|no|nr|num|number|index|idx)($|[ _.-])|(id|number|index)$", re.IGNORECASE
)
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_AS_PRINTED = re.compile(r"[-−+(]?\d[\d.,'\s]*[-)]?")  # such as 1 234,5 or (1.5): refused when it is read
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
        exact = [place for place, one in enumerate(self.names) if one == name]
        return exact or [place for place, one in enumerate(self.names) if key_of(one) == key_of(name) != ""]

    def listed(self, places: Sequence[int] | None = None) -> str:
        return some_of([repr(self.names[place]) for place in places or range(len(self.names))], 12)

    def mostly(self, place: int, test: Callable[[str], object]) -> bool:
        filled = [cell for cell in self.cells[place] if cell]
        return 2 * sum(bool(test(cell)) for cell in filled) > len(filled)


def choose_columns(head: Head, given: Columns, before: Columns, *, labelled: bool) -> Columns:
    """The columns' exact names: those that are `given`, or else a run's from `before`, or else a guess."""
    if not given.names_inputs() and before.names_inputs():
        wanted = [name for name in (before.text, before.embedding, *before.features) if name]
        missing = [name for name in wanted if not head.places(name)]
        if not missing:
            given = replace(before, label=given.label, id=given.id)
        elif len(missing) < len(wanted):
            raise UserError(f"{head.path} lacks columns that the run was trained on: {some_of(missing)}")
    if given.id is None and before.id is not None and head.places(before.id):
        given = replace(given, id=before.id)
    if given.label is None and before.label is not None and head.places(before.label):
        given = replace(given, label=before.label)
    if given.label is None and labelled and len(head.places("label")) == 1:
        given = replace(given, label="label")
    chosen = _named_inputs(head, given)
    taken = {chosen.text, chosen.embedding, *chosen.features}
    ids = given.id and head.names[head.find(given.id, "--id-column")]
    free = [
        place for place, name in enumerate(head.names) if name not in {*taken, ids} and any(head.cells[place])
    ]
    label = _label(head, free, labelled) if given.label is None else head.find(given.label, "--label-column")
    if label is not None and head.names[label] in taken:
        raise UserError(
            f"the column {head.names[label]!r} of {head.path} can't be both the label and an input"
        )
    if not chosen.names_inputs():
        chosen = _guessed_inputs(head, [place for place in free if place != label], before)
    return replace(chosen, label=None if label is None else head.names[label])


def _named_inputs(head: Head, given: Columns) -> Columns:
    if given.text is not None:
        return Columns(text=head.names[head.find(given.text, "--text-column")])
    if given.embedding is not None:
        return Columns(embedding=head.names[head.find(given.embedding, "--embedding-column")])
    names: list[str] = []
    for pattern in given.features:
        starred = re.compile(".*".join(map(re.escape, pattern.split("*", 2))))
        matching = [
            name
            for name in head.names
            if "*" in pattern
            and starred.fullmatch(name)
            and name not in ("", given.label)
            and (given.label or not _sounds_like_a_label(head, head.names.index(name)))
        ]
        names += matching or [head.names[head.find(pattern, "--feature-columns")]]
    return Columns(features=tuple(dict.fromkeys(names)))


def _label(head: Head, free: list[int], labelled: bool) -> int | None:
    """The column with a label's name, or else the only one whose values repeat, if those are words."""
    discrete = [place for place in free if not any(map(_is_fraction, head.cells[place]))]
    named = [place for place in discrete if _sounds_like_a_label(head, place)]
    repeating = [
        place
        for place in discrete
        if 2 * len(set(head.cells[place])) <= len(head.cells[place])
        and key_of(head.names[place]) not in (*TEXT_HEADERS, *ROLE_HEADERS)
        and not head.mostly(place, is_vector)
        and not set(map(key_of, head.cells[place])) <= {*PARTS["train"], *PARTS["test"]}
    ]
    candidates = [place for place in named if key_of(head.names[place]) == "label"] or named or repeating
    if len(candidates) == 1 and len(head.names) > 1 and (named or not head.mostly(candidates[0], is_number)):
        return candidates[0]
    if labelled:
        which = head.listed(candidates) if named else f"its columns: {head.listed()}"
        raise UserError(
            f"it is unclear which column of {head.path} has the labels. Give --label-column one of {which}"
        )
    return None


def _guessed_inputs(head: Head, free: list[int], before: Columns) -> Columns:
    usable = [
        place for place in free if not _is_bookkeeping(head, place) and not _sounds_like_a_label(head, place)
    ]
    vectors = [place for place in usable if head.mostly(place, is_vector)]
    numbers = [
        place
        for place in usable
        if place not in vectors
        and head.mostly(place, lambda cell: is_number(cell) or _AS_PRINTED.fullmatch(cell))
    ]
    words = [place for place in usable if place not in {*numbers, *vectors}]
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
            for place in sorted({*free, *empty} - {*numbers})
            if key_of(head.names[place]) not in ("", "id", "split", *ROLE_HEADERS)
        ]
        if unused:
            message = f"these columns of {head.path} are not taken as features: {head.listed(unused)}"
            warnings.warn(f"{message}. --feature-columns can change that", stacklevel=1)
        return Columns(features=tuple(head.names[place] for place in numbers))
    prose = [place for place in words if before.text is not None or head.mostly(place, _is_prose)]
    if not of_fractions and (len(named_texts) == 1 or (len(prose) == len(words) == 1 and not numbers)):
        return Columns(text=head.names[(named_texts or prose)[0]])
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
    if _BOOKKEEPING.fullmatch(key_of(name)) or re.search(r"[ _-](id|ID|Id)$|[a-z](Id|ID)$", name):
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
