"""Which column of a table holds the labels, and which the text, the embeddings or the features."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quotorch._errors import UserError
from quotorch.data.cells import key_of
from quotorch.data.samples import Columns, some_of

LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "classid", "target", "intent", "y")
TEXT_HEADERS = ("text", "sentence", "utterance", "query", "question", "content", "document")
_BOOKKEEPING = re.compile(
    r"(id|idx|index|row|rowid|key|uuid|split|fold|unnamed\d*|indexlevel\d+|label(text|name|id))?"
)
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_VECTOR = re.compile(
    r"[\[({]\s*[-+]?\.?\d[-+.,;\s\deEnaifNAI]*[\])}]?|[-+]?\.?\d[-+.\deE]*(?:[,;\s]+[-+.\deE]+){3,}"
)
_MANY_NUMBERS = 8  # so many columns of numbers are the features, whatever text stands beside them


def is_number(cell: str) -> bool:
    return re.fullmatch(_NUMBER, cell) is not None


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
            given = replace(before, label=given.label)
        elif len(missing) < len(wanted):
            raise UserError(f"{head.path} lacks columns that the run was trained on: {some_of(missing)}")
    if given.label is None and before.label is not None and head.places(before.label):
        given = replace(given, label=before.label)
    chosen = _named_inputs(head, given)
    taken = {chosen.text, chosen.embedding, *chosen.features}
    free = [place for place, name in enumerate(head.names) if name not in taken and any(head.cells[place])]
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
        matching = [name for name in head.names if starred.fullmatch(name) and name != given.label]
        names += matching or [head.names[head.find(pattern, "--feature-columns")]]
    return Columns(features=tuple(dict.fromkeys(names)))


def _label(head: Head, free: list[int], labelled: bool) -> int | None:
    """The column with a label's name, or else the only one of words that repeat."""
    discrete = [place for place in free if not any(map(_is_fraction, head.cells[place]))]
    named = [place for place in discrete if key_of(head.names[place]) in LABEL_HEADERS]
    repeating = [
        place
        for place in discrete
        if not _is_bookkeeping(head.names[place])
        and key_of(head.names[place]) not in TEXT_HEADERS
        and not head.mostly(place, lambda cell: is_number(cell) or _VECTOR.fullmatch(cell))
        and 2 * len(set(head.cells[place])) <= len(head.cells[place])
    ]
    candidates = [place for place in named if key_of(head.names[place]) == "label"] or named or repeating
    if len(candidates) == 1 and len(head.names) > 1:
        return candidates[0]
    if labelled:
        which = (
            f"one of {head.listed(candidates)}"
            if len(candidates) > 1
            else f"one of its columns: {head.listed()}"
        )
        raise UserError(
            f"it is unclear which column of {head.path} has the labels. Give --label-column {which}"
        )
    return None


def _guessed_inputs(head: Head, free: list[int], before: Columns) -> Columns:
    vectors, numbers, texts = [], [], []
    for place in free:
        name = head.names[place]
        if _is_bookkeeping(name) or (
            key_of(name) in LABEL_HEADERS and not any(map(_is_fraction, head.cells[place]))
        ):
            continue
        if head.mostly(place, is_number):
            numbers.append(place)
        elif head.mostly(place, _VECTOR.fullmatch):
            vectors.append(place)
        else:
            texts.append(place)
    named_texts = [place for place in texts if key_of(head.names[place]) in TEXT_HEADERS]
    if before.text is not None:  # the run reads nothing but text
        vectors, numbers = [], []
    if len(vectors) == 1:
        return Columns(embedding=head.names[vectors[0]])
    if not vectors and numbers and (len(numbers) >= _MANY_NUMBERS or not texts):
        if texts:
            warnings.warn(
                f"these columns of {head.path} hold no numbers, and are left out: {head.listed(texts)}",
                stacklevel=1,
            )
        return Columns(features=tuple(head.names[place] for place in numbers))
    if not vectors and (len(named_texts) == 1 or (len(texts) == 1 and not numbers)):
        return Columns(text=head.names[(named_texts or texts)[0]])
    raise UserError(
        f"it is unclear which columns of {head.path} to read. Give --text-column, --embedding-column, "
        f"--feature-columns or --path-column. Its columns are {head.listed()}"
    )


def _is_bookkeeping(name: str) -> bool:
    """Whether the column numbers or divides the rows, and so says nothing about a sample."""
    return bool(_BOOKKEEPING.fullmatch(key_of(name)) or re.search(r"[ _-](id|ID|Id)$|[a-z](Id|ID)$", name))


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and not float(cell.replace(",", ".")).is_integer()
