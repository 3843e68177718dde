"""Labels and ids as people write them. All readers pass theirs through here."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence

from quotorch._util.errors import UserError

AS_WRITTEN = "--exact-labels (in Python, exact_labels=True)"
_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+|,0)")
_ROUNDED = re.compile(r"-?[1-9]([.,][0-9]+)?[eE]\+[0-9]{2,3}|-?[1-9][0-9]{15,}\.0")
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_LIST = re.compile(
    r"""\[\s*(?:(?:['"\d-]|np\.).*|.*[,;].*)?\]|\(['"\d-].*(?<=,).*\)|\{['"\d-].*\}|\(\)""", re.DOTALL
)
_NO_LABEL = re.compile(r"nan|NaN|NAN|None|(?i:<na>|#?n/a|null)|#[A-Z/0]+[!?]|\\N|\?")
_NEGATIVE_MARK = re.compile(r"-(1|100|9+)")


def without_decimals(name: str) -> str:
    """`500` for `500.0`, as pandas writes a column of integers that once had a blank."""
    if re.fullmatch(r"[1-9]e\+0[5-9]", name):  # as R writes 100000
        return str(int(float(name)))
    whole = _WHOLE_FLOAT.fullmatch(name)
    return whole[1] if whole else name


def checked_names(names: Sequence[str], what: str, where: Callable[[int], str]) -> list[str]:
    """Ids or labels, with whole numbers written as such. `where` names a row in an error."""
    for row, name in enumerate(names):
        if _ROUNDED.fullmatch(name) and without_decimals(name) in (name, name[:-2]):
            raise UserError(
                f"{where(row)} has the {what} {name}, a float too large to keep its last digits: "
                f"save the {what}s as integers or text"
            )
    return list(map(without_decimals, names))


def checked_labels(
    labels: Sequence[str], where: Callable[[int], str], *, required: bool, exact: bool
) -> list[str]:
    """The labels, with an empty one for each mark of "no label". With `exact`, each stays as written."""
    distinct = list(dict.fromkeys(labels))

    def first(label: str) -> str:
        return where(labels.index(label))

    plain = distinct if exact else checked_names(distinct, "label", lambda at: first(distinct[at]))
    classes = set(plain) - {""}
    marks = set() if exact else marks_among(classes)
    meant = {label: "" if one in marks else one for label, one in zip(distinct, plain, strict=True)}
    for label, one in meant.items():
        if required and not one:
            other = f". If {label!r} is a class, give {AS_WRITTEN}" if label else ""
            raise UserError(f"{first(label)} has no label: fill it in, or remove the sample{other}")
        if not exact and _is_list(one, classes):
            raise UserError(
                f"{first(label)} has a list of labels, {label[:60]!r}: give each sample one label or, "
                f"if each list is a class, give {AS_WRITTEN}"
            )
    if not exact:
        refuse_twins(meant.values(), lambda label: f"{label!r} ({first(distinct[plain.index(label)])})")
    return [meant[label] for label in labels]


def refuse_twins(labels: Collection[str], named: Callable[[str], str] = repr) -> None:
    """Two labels that differ only in case or spacing are most often one class."""
    seen: dict[str, str] = {}
    for label in sorted(set(labels) - {""}):
        plain = re.sub(r"(?<=\d)[\s_]+(?=\d)", "/", unicodedata.normalize("NFKC", label).casefold())
        parts = (
            plain[1:-1].replace(",", " ").split()
            if plain[0] + plain[-1] == "[]"
            else re.split(r"[,;|](?!\d)", plain)
        )
        key = ",".join(sorted(re.sub(r"[\s\0_]|\.$|(?<=[a-z])-(?=[a-z])", "", part) for part in parts))
        if (twin := seen.setdefault(key, label)) != label:
            raise UserError(
                f"the labels {named(twin)} and {named(label)} differ only in case or spacing, or in the "
                f"order of a list: spell them alike or, if that matters, give {AS_WRITTEN}"
            )


def marks_among(classes: set[str]) -> set[str]:
    """`NA` is a mark only among numbers. A negative one, such as −1, must be beside a word or 3 classes."""
    marks = set(filter(_NO_LABEL.fullmatch, classes))
    numbers = set(filter(_INTEGER.fullmatch, classes))
    if numbers and classes - marks - numbers == {"NA"}:
        marks.add("NA")
    negative = {one for one in numbers if one[0] == "-"}
    others = classes - marks - negative
    stand_out = len(others) > 2 or not others <= numbers
    return marks | (negative if stand_out and all(map(_NEGATIVE_MARK.fullmatch, negative)) else set())


def _is_list(label: str, classes: set[str]) -> bool:
    """As Python or JSON writes one, or other classes with a delimiter between them."""
    parts = [part.strip() for part in re.split("[,;|]", label)]
    return bool(_LIST.fullmatch(label)) or (len(parts) > 1 and classes.issuperset(parts))
