"""What an optimizer's step checks of a rotated layer: that its rotation trains, and its weight does not."""

from collections.abc import Callable
from typing import Any

import torch

from quotorch._geometry.weights import WeightManifold

LABEL = "the rotation of "


class RotationChecks:
    """`parameters` is the layer's dict of them, which tells this when the weight is read."""

    def __init__(self, parameters: Any) -> None:
        self.parameters = parameters
        self.is_read = self.is_called = False

    @staticmethod
    def are_needed(manifolds: dict[str, WeightManifold]) -> bool:
        return "rotation" in manifolds and manifolds["rotation"].label.startswith(LABEL)

    def note_read(self) -> None:
        """Only a read after the optimizer was built counts: an earlier one only inspects the layer."""
        if not self.is_called and torch.is_grad_enabled() and "rotation" in self.parameters.manifolds:
            self.is_read = "lacks_optimizer" not in vars(self.parameters.manifolds["rotation"])

    def weight_ids(self) -> list[int]:
        return [id(self.parameters.get("weight"))]

    def check_step(self, held_ids: Callable[[], set[int]]) -> None:
        weight, rotation = self.parameters.get("weight"), self.parameters.get("rotation")
        if (
            weight is None
            or rotation is None
            or (layout := self.parameters.manifolds.get("rotation")) is None
        ):
            return
        if weight.grad is not None and id(weight) in held_ids():
            weight.grad = None  # `requires_grad_` has thawed it with the rest of the model
        if not rotation.requires_grad:
            return
        if "lacks_optimizer" in vars(layout) and id(weight) in held_ids() and id(rotation) not in held_ids():
            raise ValueError(
                f"no optimizer holds {layout.label}, so that layer would stop training: call "
                "`quotorch.nn.rotate` before you build the optimizer, and give it `model.parameters()`"
            )
        if self.is_read and not self.is_called and rotation.grad is None and id(rotation) in held_ids():
            raise ValueError(
                f"{layout.label} cannot train, as the model reads that weight without calling its layer: "
                "`quotorch.nn.release` the model, and `constrain` this weight or leave it plain"
            )
