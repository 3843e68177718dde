"""The settings of a training job. The command line and `train` both take their options from this one list."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from quotorch._errors import UserError

LOSSES = {  # by method, with its default first
    "batch": ("nca", "triplet", "npair", "binomial", "custom"),
    "two-stream": ("spanning-tree",),
    "episodic": ("wlmnc", "lmnc", "baseline"),
}


@dataclass(frozen=True)
class Option:
    kind: type | tuple[str, ...]
    help: str
    least: float = 0  # a number's lower bound
    above: bool = False  # whether it must exceed that
    needs: str = ""  # the option has no effect without this
    applies: Callable[["Settings"], object] = lambda _: True


def _option(kind: type | tuple[str, ...], help: str, **more: Any) -> Any:
    return dataclasses.field(default=None, metadata={"option": Option(kind, help, **more)})


def _with(name: str, *values: str) -> dict[str, Any]:
    return {"needs": f"--{name} {' or '.join(values)}", "applies": lambda s: getattr(s, name) in values}


_IMAGES = {"needs": "images, not features", "applies": lambda s: s.backbone}
_FINETUNE = {"needs": "--finetune", "applies": lambda s: s.finetune}
_CONSISTENCY = {"needs": "--consistency", "applies": lambda s: s.consistency}
_BATCHES = _with("method", "batch", "two-stream")
_EPISODES = _with("method", "episodic")
_STREAMS = _with("method", "two-stream")


@dataclass(frozen=True)
class Settings:
    """None is "not given" until `defaults.completed` has filled it in, and "does not apply" after."""

    backbone: str = _option(
        str, "dinov2-small (default), a timm name, torchvision/NAME, or convnet from scratch.", **_IMAGES
    )
    pretrained: bool = _option(bool, "Start the backbone from published weights (default).", **_IMAGES)
    finetune: bool = _option(bool, "Train the backbone too. The default only from scratch.", **_IMAGES)
    image_size: int = _option(int, "Pixels a side. Default: the backbone's.", least=1, **_IMAGES)
    augment: str = _option(("photo", "drawing", "none"), "Default: photo.", **_FINETUNE)
    mirror: bool = _option(
        bool,
        "Average the features of an image and its mirror image. Default: if that scores better.",
        needs="a frozen backbone",
        applies=lambda s: s.backbone and not s.finetune,
    )
    dim: int = _option(int, "The embedding's width. Default: 64.", least=2)
    head: str = _option(("stiefel", "quotient", "plain"), "The embedding layer. Default: stiefel.")
    metric: str = _option(
        ("preconditioned", "scale-invariant", "euclidean"), "The quotient's.", **_with("head", "quotient")
    )
    method: str = _option(tuple(LOSSES), "How samples are drawn and compared. Default: batch.")
    loss: str = _option(sum(LOSSES.values(), ()), "Default: nca, spanning-tree or wlmnc, by method.")
    margin: float = _option(
        float, "The loss's margin.", **_with("loss", "triplet", "spanning-tree", "lmnc", "wlmnc")
    )
    mining: str = _option(
        ("semihard", "semihard-all", "hard", "all"), "Of triplets.", **_with("loss", "triplet")
    )
    temperature: float = _option(
        float,
        "Divides squared distances in a softmax.",
        above=True,
        needs="--loss nca or npair, or the prototypical network's baseline",
        applies=lambda s: s.loss in ("nca", "npair") or (s.loss, s.network) == ("baseline", "prototypical"),
    )
    optimizer: str = _option(("adam", "sgd", "rmsprop"), "Default: adam. sgd has momentum 0.9.")
    lr: float = _option(float, "The learning rate. Default: by optimizer.", above=True)
    backbone_lr: float = _option(
        float, "Default: --lr, or a hundredth of it if pretrained.", above=True, **_FINETUNE
    )
    weight_decay: float = _option(float, "Default: 0.")
    epochs: int = _option(int, "Default: by the size of the data.", least=1)
    classes_per_batch: int = _option(int, "Default: 16, or 12 a stream.", least=2, **_BATCHES)
    samples_per_class: int = _option(
        int, "In a batch, stream or group. Default: 4 to 8.", least=2, **_BATCHES
    )
    validation: float = _option(float, "The share to hold out, or 0 for none. Default: 0.2.")
    refit: bool = _option(
        bool,
        "Train again on all the data, for the best number of epochs (default).",
        needs="a frozen backbone and --validation above 0",
        applies=lambda s: s.validation and not s.finetune,
    )
    seed: int = _option(int, "Default: 0.")
    consistency: float = _option(
        float,
        "The weight λ of graph consistency. Default: 0, or 0.01 if grouped.",
        **_with("method", "batch"),
    )
    consistency_form: str = _option(("matrix", "edges", "propagated"), "Default: matrix.", **_CONSISTENCY)
    groups: int = _option(int, "Groups in a batch. Default: 2.", least=2, **_CONSISTENCY)
    grouped: bool = _option(
        bool,
        "The data comes in ready-made groups: folders above the classes, or an .npz's `groups`.",
        **_with("method", "batch"),
    )
    boundary: float = _option(float, "The distance α. Default: from the embeddings.", above=True, **_STREAMS)
    terms: str = _option(("both", "graph", "shuffled"), "Of the two-stream loss.", **_STREAMS)
    positives: str = _option(
        ("tree", "all"),
        "Of the graph term.",
        needs="--method two-stream with its graph term",
        applies=lambda s: s.method == "two-stream" and s.terms != "shuffled",
    )
    network: str = _option(("prototypical", "relation"), "Default: prototypical.", **_EPISODES)
    ways: int = _option(int, "Classes an episode. Default: 20.", least=2, **_EPISODES)
    shots: int = _option(int, "Support samples a class. Default: 1.", least=1, **_EPISODES)
    queries: int = _option(int, "Queries a class. Default: 5.", least=1, **_EPISODES)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        """Each value checked on its own."""
        for name in given.keys() - OPTIONS.keys():
            close = difflib.get_close_matches(name, OPTIONS, n=1)
            raise UserError(f"unknown setting {name!r}" + (f": did you mean {close[0]!r}?" if close else ""))
        return cls(**{name: _checked(name, value) for name, value in given.items() if value is not None})

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in dataclasses.fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _checked(name: str, value: Any) -> Any:
    option = OPTIONS[name]
    if isinstance(option.kind, tuple):
        fits, wanted = value in option.kind, f"one of {', '.join(option.kind)}"
    elif option.kind in (int, float):
        number = isinstance(value, Integral if option.kind is int else Real) and not isinstance(value, bool)
        fits = number and abs(value) < 2**63 and math.isfinite(value)
        fits = fits and (value > option.least if option.above else value >= option.least)
        kind = "a whole number" if option.kind is int else "a number"
        wanted = f"{kind} {'above' if option.above else 'of at least'} {option.least}"
        value = option.kind(value) if fits else value
    else:
        fits, wanted = isinstance(value, option.kind), "a name" if option.kind is str else "true or false"
    if not fits:
        raise UserError(f"{flag(name)} is {value!r}: give {wanted}")
    return value
