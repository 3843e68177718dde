"""Accelerate keeps an offloaded layer's values elsewhere, and lends them to the layer only for its call."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import nn

from quotorch.nn._huggingface.classes import loaded


def is_offloaded(layer: nn.Module) -> bool:
    return any(check(layer) for check in loaded("accelerate.utils.has_offloaded_params"))


def with_values(layer: nn.Module) -> contextlib.AbstractContextManager[Any]:
    if not is_offloaded(layer):
        return contextlib.nullcontext()
    return loaded("accelerate.utils.align_module_device")[0](layer)


def refuse_offloaded(layers: Iterable[nn.Module], action: str) -> None:
    if any(map(is_offloaded, layers)):
        raise ValueError(
            f"the model is offloaded, so its weights are out of reach: {action} it before you offload it, "
            "or load it without a `device_map`"
        )
