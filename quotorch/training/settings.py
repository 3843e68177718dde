"""What a user may set: one model with the common options and those of every method.

The command's flags, the keywords of `qt.train` and the service's form all come from it.
"""

import dataclasses
import difflib
from collections.abc import Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, get_args

from pydantic import ValidationError, create_model, field_validator

from quotorch._util.errors import UserError
from quotorch.models.names import SCRATCH
from quotorch.training.common import CommonOptions
from quotorch.training.methods import METHODS
from quotorch.training.methods.base import CUSTOM, Method
from quotorch.training.options import AUTO, Needs, Option, flag, option_of

_LARGEST: Any = 2**63


def _method_and_loss() -> dict[str, Any]:
    """These two fields, with their choices and their help completed from the list of methods."""
    method, loss = (option_of(CommonOptions.model_fields[name]) for name in ("method", "loss"))
    summaries = ". ".join(f"{one.name}: {one.summary}" for one in METHODS)
    losses = "; ".join(f"{', '.join(named(one.losses))} for {one.name}" for one in METHODS if one.losses)
    method = dataclasses.replace(
        method,
        help=f"{method.help} {summaries}.",
        shown="learner, or batch if the backbone is trained or another of these options is given",
    )
    loss = dataclasses.replace(
        loss,
        help=f"{loss.help[:-1]}: {losses}.",
        shown=", ".join(f"{one.losses[0]} for {one.name}" for one in METHODS if one.losses),
    )
    return {
        "method": (Literal[tuple(one.name for one in METHODS)], method.field()),
        "loss": (Literal[tuple(name for one in METHODS for name in one.losses)], loss.field()),
    }


def _joined(name: str) -> tuple[Any, Any]:
    """One field for an option that one method has, or several with a default each."""
    fields = {one.name: one.model_fields[name] for one in METHODS if name in one.model_fields}
    options = {method: option_of(field) for method, field in fields.items()}
    defaults = {method: one.default_in_words() for method, one in options.items()}
    shown = "; ".join(f"for {method}, {words}" for method, words in defaults.items())
    needs = [one.needs.words if one.needs else f"--method {method}" for method, one in options.items()]
    first = next(iter(fields))
    if len({(fields[method].annotation, one.range_in_words()) for method, one in options.items()}) > 1:
        raise TypeError(f"the methods {', '.join(fields)} give the option {name} different types or bounds")
    joined = dataclasses.replace(
        options[first],
        stepwise=all(one.stepwise for one in METHODS if one.name in fields),
        shown=shown if len(set(defaults.values())) > 1 else defaults[first],
        needs=Needs(", or ".join(needs), lambda s: s.method in options and options[s.method].applies(s)),
    )
    return fields[first].annotation, joined.field()


def named(choices: tuple[str, ...]) -> list[str]:
    """The choices that can be given by name."""
    return [choice for choice in choices if choice != CUSTOM]


if TYPE_CHECKING:
    _AllOptions = CommonOptions
else:
    _AllOptions = create_model(
        "AllOptions",
        __base__=CommonOptions,
        **_method_and_loss(),
        **{
            name: _joined(name)
            for one in METHODS
            for name in one.model_fields
            if name not in Method.model_fields
        },
    )


class Settings(_AllOptions):
    """The options of `quotorch train`, with underscores for dashes."""

    @field_validator("*", mode="before")
    @classmethod
    def _as_python_number(cls, value: Any) -> Any:
        """Take NumPy's numbers too, and no number that a tensor can't hold."""
        if isinstance(value, bool) or not isinstance(value, Real):
            return value
        if not abs(value) < _LARGEST:  # also if it is NaN
            raise ValueError("out of range")
        return int(value) if isinstance(value, Integral) else float(value)

    @field_validator("feature_columns", mode="before")
    @classmethod
    def _as_one_text(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        """Check each value by itself. Whether they fit together is for the plan to say."""
        for name in given.keys() - OPTIONS.keys():
            close = difflib.get_close_matches(name, OPTIONS, n=1)
            raise UserError(f"unknown setting {name!r}" + (f": did you mean {close[0]!r}?" if close else ""))
        try:
            return cls.model_validate({name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            huge = error.errors()[0]["type"] == "value_error" and abs(given[name]) >= _LARGEST
            wanted = _wanted(name) + (" and below 2^63" if huge else "")
            raise UserError(f"{flag(name)} is {given[name]!r}: give {wanted}") from None

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> "Settings":
        """The settings that give a stored plan again."""
        given = {name: value for name, value in values.items() if value != AUTO}
        if given.get("dim") == 1:  # the default for one column of features, though it can't be given
            del given["dim"]
        return cls.of(given)

    def for_method(self) -> Method:
        """The method that these settings name, holding those of them that it has."""
        trains_backbone = self.finetune is not False and (
            self.finetune or self.pretrained is False or self.backbone == SCRATCH
        )
        in_batches = trains_backbone or any(OPTIONS[name].stepwise for name in self.as_dict())
        method = next(
            one for one in METHODS if one.name == (self.method or ("batch" if in_batches else "learner"))
        )
        values: dict[str, Any] = {name: value for name, value in self if name in method.model_fields}
        return method.model_construct(**values).filled(method=method.name)


OPTIONS: dict[str, Option] = {name: option_of(field) for name, field in Settings.model_fields.items()}


def kind_of(name: str) -> type | list[str]:
    """The option's type, or its choices."""
    annotation: Any = Settings.model_fields[name].annotation
    return named(get_args(annotation)) or annotation


def _wanted(name: str) -> str:
    kind = kind_of(name)
    if isinstance(kind, list):
        return f"one of {', '.join(kind)}"
    if kind in (int, float):
        return f"{'a whole number' if kind is int else 'a number'}{OPTIONS[name].range_in_words()}"
    return "a name" if kind is str else "true or false"
