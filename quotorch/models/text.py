"""Features of text, from a sentence-transformers model. Each text's are computed once and cached."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._errors import UserError
from quotorch._progress import Bar
from quotorch.models import cache

_PROBE = "A sentence whose features tell one model from another."
_PROBE_NUMBERS = 16
_TEXTS_AT_ONCE = 256


@dataclass(frozen=True)
class TextEncoder:
    """A run stores this and not the model itself, which is loaded by its name on first use."""

    name: str  # on the Hugging Face hub, or a folder
    probe: tuple[float, ...]  # the start of the features of one fixed sentence

    @classmethod
    def named(cls, name: str) -> "TextEncoder":
        name = os.path.abspath(name) if os.path.isdir(name) else name
        return cls(name, tuple(_probe(name)[:_PROBE_NUMBERS].tolist()))

    def features(self, texts: Sequence[str], device: torch.device, *, progress: bool = False) -> Tensor:
        """The (n, width) features, on the CPU."""
        probe = self._checked_probe()
        texts = [text.encode(errors="replace").decode() for text in texts]
        keys = [hashlib.sha256(text.encode()).digest() for text in texts]
        with cache.opened(_digest(self.name)) as stored:
            table, missing = stored.look_up(keys, len(probe))
            missing.sort(key=lambda row: len(texts[row]))  # texts of one length need no padding
            with Bar(total=len(missing), desc="features", unit="text", disable=not progress, delay=1) as bar:
                for start in range(0, len(missing), _TEXTS_AT_ONCE):
                    rows = missing[start : start + _TEXTS_AT_ONCE]
                    table[rows] = _encoded(self.name, [texts[row] for row in rows], device)
                    stored.add([keys[row] for row in rows], table[rows])
                    bar.update(len(rows))
        return torch.from_numpy(table)

    def own_copy(self) -> Any:
        """The `SentenceTransformer`, loaded anew so that the caller may change it."""
        self._checked_probe()
        return _loaded.__wrapped__(self.name)

    def _checked_probe(self) -> np.ndarray:
        probe = _probe(self.name)
        known = probe[:_PROBE_NUMBERS]
        if len(known) != len(self.probe) or not np.allclose(
            known, self.probe, atol=0.01 * np.abs(self.probe).max()
        ):
            raise UserError(f"the text model {self.name} has changed since this run was trained: train again")
        return probe


def text_width(name: str) -> int:
    return len(_probe(TextEncoder.named(name).name))


def _encoded(name: str, texts: list[str], device: torch.device) -> np.ndarray:
    return _loaded(name).encode(texts, device=str(device), show_progress_bar=False).astype(np.float32)


@functools.lru_cache
def _probe(name: str) -> np.ndarray:
    return _encoded(name, [_PROBE], torch.device("cpu"))[0]


@functools.lru_cache
def _digest(name: str) -> str:
    model = _loaded(name)
    return cache.digest_of(model, (name, str(model)))


@functools.lru_cache(1)
def _loaded(name: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise UserError("text needs sentence-transformers: `pip install sentence-transformers`") from error
    try:
        with no_progress_bar(), torch.random.fork_rng(devices=[]):
            return SentenceTransformer(name, device="cpu", trust_remote_code=False)
    except Exception as error:  # the hub's client and each kind of model have errors of their own
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        raise UserError(
            f"cannot get the text model {name}, which is downloaded on first use: {reason}"
        ) from error


@contextlib.contextmanager
def no_progress_bar() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
