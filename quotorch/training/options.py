"""How an option is declared. Its flag, keyword, help, check and default all come from that one line."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import Field
from pydantic.fields import FieldInfo

AUTO = "auto"  # in a plan, the value of an option that only the features can decide

# The headings of `train --help`, in their order. A method may add its own, which come after these.
COMMON = "Common options"
IMAGES = "Images"
LEARNING = "Training in batches (any of these options, or those below, switches to it)"
TABLES = "Tables and text"
TOPICS = (COMMON, TABLES, IMAGES, LEARNING)


@dataclass(frozen=True)
class Needs:
    """A condition on the other settings, without which an option has no effect and is refused."""

    words: str
    holds: Callable[[Any], object]


def needs_choice(name: str, *values: str) -> Needs:
    return Needs(f"{flag(name)} {' or '.join(values)}", lambda settings: getattr(settings, name) in values)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_typed(name: str, value: object) -> str:
    """An option and its value, as they are written on the command line."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {value}"


@dataclass(frozen=True)
class Option:
    """One option of `train`.

    Attributes:
        topic: Its heading in the help.
        help: What it does, in a sentence or two.
        default: A value, or a function of the settings that are declared before it. None leaves the
            default to `Method.sized`, which knows the data.
        shown: The default in words, where it is no plain value.
        needs: When it has an effect.
        stepwise: Whether only training in batches has it. Giving it then chooses that kind of training.
        least: A number's lowest value.
        above: A value that a number must exceed.
        most: A number's highest value.
    """

    topic: str
    help: str
    default: Any = None
    shown: str = ""
    needs: Needs | None = None
    stepwise: bool = False
    least: float | None = None
    above: float | None = None
    most: float | None = None

    def field(self) -> Any:
        """A pydantic field that carries this option. Its value None means "not given"."""
        bounds: dict[str, Any] = {"ge": self.least, "gt": self.above, "le": self.most}
        return Field(None, description=self.described(), json_schema_extra=self, **bounds)

    def __call__(self, schema: dict[str, Any]) -> None:
        """pydantic calls this with the field's JSON schema, where None would pass for the default."""
        del schema["default"]

    def applies(self, settings: Any) -> bool:
        return (settings.stepwise or not self.stepwise) and (
            self.needs is None or bool(self.needs.holds(settings))
        )

    def default_in_words(self) -> str:
        return self.shown or str(self.default)

    def described(self) -> str:
        needs = f" Needs {self.needs.words}." if self.needs else ""
        return f"{self.help}{needs}  [default: {self.default_in_words()}]"

    def range_in_words(self) -> str:
        if None not in (self.least, self.most):
            return f" from {self.least} to {self.most}"
        bounds = {"of at least": self.least, "above": self.above, "of at most": self.most}
        return " and".join(f" {words} {bound}" for words, bound in bounds.items() if bound is not None)


def option(topic: str, help: str, **details: Any) -> Any:
    """Declare a field of the settings. `Option` explains the details."""
    return Option(topic, help, **details).field()


def option_of(field: FieldInfo) -> Option:
    assert isinstance(field.json_schema_extra, Option)
    return field.json_schema_extra
