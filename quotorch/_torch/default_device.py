"""Code that keeps labels and row numbers on the CPU, whatever `torch.set_default_device` was given."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

_overridden: ContextVar[torch.device | None] = ContextVar("overridden", default=None)


@contextlib.contextmanager
def cpu_by_default() -> Iterator[None]:
    """A tensor that is made without a device is on the CPU. It also serves as a decorator."""
    default = torch.get_default_device()
    if default.type == "cpu":  # a device's context slows every operation down
        yield
        return
    token = _overridden.set(default)
    try:
        with torch.device("cpu"):
            yield
    finally:
        _overridden.reset(token)


def users_default_device() -> contextlib.AbstractContextManager[object]:
    """Undoes `cpu_by_default`, for a call of the user's own code."""
    return _overridden.get() or contextlib.nullcontext()
