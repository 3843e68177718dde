"""Runs the user's code reproducibly, and leaves the global random state as it was."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from quotorch._torch.devices import exact_products
from quotorch._torch.precision import no_autocast


@contextlib.contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    """Seed Python, NumPy and torch, also on `devices`, turn autocast and TF32 off, and undo it."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(exact_products())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(int(seed))
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(int(seed))  # torch.manual_seed would reach every GPU
        for device in set(devices):
            undo.enter_context(no_autocast(device))
            if device.type != "cpu":
                backend = torch.get_device_module(device)
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
                backend.set_rng_state(torch.Generator(device).manual_seed(int(seed)).get_state(), device)
        yield
