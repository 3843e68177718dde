"""What a method must provide, and the options that several methods have.

`--help` imports every method, so a method's file loads no torch at its top. It reaches the library as
`qt.losses` and `qt.samplers`, which load on first use.
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from quotorch.training.common import CommonOptions
from quotorch.training.options import LEARNING, option, option_of

if TYPE_CHECKING:
    from torch import Tensor

    from quotorch.data import Samples
    from quotorch.samplers._base import SeededSampler

Loss = Callable[["Tensor", "Tensor"], "Tensor"]
Self = TypeVar("Self", bound="Method")
CUSTOM = "custom"  # the name under which a loss that was given as a function is stored

# A method that has one of these completes it with its own default.
margin_option = partial(
    option, LEARNING, "How much nearer a sample must be to its own class than to another.", least=0
)
temperature_option = partial(
    option,
    LEARNING,
    "Divides the squared distances in the loss's softmax. A lower one weighs the nearest samples more.",
    default=0.2,
    above=0,
)
classes_option = partial(option, LEARNING, "How many classes a batch draws its samples from.", least=2)
samples_option = partial(option, LEARNING, "How many samples of each class a batch draws.", least=2)


class Criterion(ABC):
    """The loss of one batch, as the method's sampler lays it out.

    Attributes that are torch modules are moved to the device, trained and saved under their names.
    """

    @abstractmethod
    def __call__(self, embeddings: Tensor, labels: Tensor) -> Tensor: ...

    def before_step(self, progress: float, codes: Tensor, embed: Callable[[Tensor], Tensor]) -> None:
        """`progress` runs from 0 to 1. `codes` are the training labels, and `embed` takes rows of them."""
        return None

    def class_weights(self) -> Tensor | None:
        """The weight of each confusion of two classes, for the report, if the loss has such weights."""
        return None

    def awaits_switch(self) -> bool:
        """Whether a loss of two stages is still in its first."""
        return False


class Method(CommonOptions):
    """The settings of one way to train, with all that follows from them. Its fields are its options."""

    name: ClassVar[str]  # as in `--method NAME`
    summary: ClassVar[str]  # follows the name in the help
    losses: ClassVar[tuple[str, ...]] = ()  # the default comes first
    stepwise: ClassVar[bool] = False
    judged_by: ClassVar[str] = "map_at_r"  # the held-out score that picks the best epoch

    def check(self) -> None:
        """Raise a UserError for options that are valid alone, but that this method can't train with."""

    def arranged(self, samples: Samples) -> Samples:
        """The samples as this method reads them."""
        return dataclasses.replace(samples, groups=None)

    def learns_distance(self) -> bool:
        """Whether the model compares embeddings with a relation network."""
        return False

    def choices(self, start: Callable[[], Tensor], codes: Tensor) -> dict[str, Any]:
        """A value for each of its options that is "auto". `start` embeds the training rows, untrained."""
        return {}

    def episodes_to_score(self, codes: Tensor) -> dict[str, int] | None:
        """The shape of the few-shot episodes that held-out data with these labels is scored on, if any."""
        return None

    def filled(self: Self, **defaults: Any) -> Self:
        """A copy that has these values for the options that have none yet, and that have an effect."""
        fields = type(self).model_fields
        return self.model_copy(
            update={
                name: value
                for name, value in defaults.items()
                if getattr(self, name) is None and option_of(fields[name]).applies(self)
            }
        )


class StepwiseMethod(Method):
    """A method that an optimizer trains, one batch a step."""

    stepwise = True

    @abstractmethod
    def sized(self: Self, class_sizes: Tensor) -> Self:
        """These settings with the defaults that depend on the sizes of the training classes."""

    @abstractmethod
    def batch_size(self) -> int:
        """How many samples of an epoch one step uses up."""

    @abstractmethod
    def sampler(self, labels: Sequence[str], groups: Sequence[str] | None) -> SeededSampler:
        """Draws the batches. It raises a ValueError if the data can't fill them."""

    @abstractmethod
    def criterion(self, comparer: Any, custom: Loss | None) -> Criterion:
        """`comparer` is the model's few-shot network, and `custom` a loss that was given as a function."""

    def least_class_size(self) -> int:
        """A class with fewer samples is left out of the training."""
        return 1

    def samples_a_step(self) -> int:
        """How many samples pass through the model at once."""
        return self.batch_size()

    def usable_sizes(self, class_sizes: Tensor) -> Tensor:
        """Without the classes that are too small. If most are, all stay, and the sampler refuses them."""
        least = self.least_class_size()
        return class_sizes[class_sizes >= least] if int(class_sizes.median()) >= least else class_sizes
