"""Features of text, from a sentence-transformers model. Each text's are computed once and cached."""

import contextlib
import functools
import hashlib
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch._util.progress import Bar
from quotorch.models import cache

_PROBE = "A sentence whose features tell one model from another."
_PROBE_NUMBERS = 16
_TEXTS_AT_ONCE = 256
_ONE_AT_A_TIME = threading.RLock()  # a tokenizer keeps its settings between calls, so threads can't share it


class CutTextWarning(UserWarning):
    pass


@dataclass(frozen=True)
class TextEncoder:
    """A run stores this and not the model itself, which is loaded by its name on first use."""

    name: str  # on the Hugging Face hub, or a folder
    probe: tuple[float, ...]  # the start of the features of one fixed sentence

    @classmethod
    def named(cls, name: str) -> "TextEncoder":
        name = os.path.abspath(name) if os.path.isdir(name) else name
        return cls(name, tuple(_network(name).probe[:_PROBE_NUMBERS].tolist()))

    def features(
        self, texts: Sequence[str], device: torch.device, *, progress: bool = False, cached: bool = True
    ) -> Tensor:
        """The (n, width) features, on the CPU."""
        network = self._checked()
        texts = [text.encode(errors="replace").decode() for text in texts]
        keys = [hashlib.sha256(text.encode()).digest() for text in texts]
        with cache.opened(f"{network.digest}-{device.type}" if cached else None) as stored:
            table, missing = stored.look_up(keys, len(network.probe))
            missing.sort(key=lambda row: len(texts[row]))  # texts of one length need no padding
            with Bar(total=len(missing), desc="features", unit="text", disable=not progress, delay=1) as bar:
                for start in range(0, len(missing), _TEXTS_AT_ONCE):
                    rows = missing[start : start + _TEXTS_AT_ONCE]
                    table[rows] = network.encoded([texts[row] for row in rows], device)
                    stored.add([keys[row] for row in rows], table[rows])
                    bar.update(len(rows))
        if cut := network.count_cut(texts):
            warnings.warn(
                f"{cut:,} of {len(texts):,} texts are cut, as the text model reads only the first "
                f"{network.model.max_seq_length:,} tokens: split them, or choose a --text-model that reads "
                "more",
                CutTextWarning,
                stacklevel=1,
            )
        return torch.from_numpy(table)

    def own_copy(self) -> Any:
        """The `SentenceTransformer`, loaded anew so that the caller may change it."""
        self._checked()
        return _loaded(self.name)

    def _checked(self) -> "_Network":
        network = _network(self.name)
        known = network.probe[:_PROBE_NUMBERS]
        if len(known) != len(self.probe) or not np.allclose(
            known, self.probe, atol=0.01 * np.abs(self.probe).max()
        ):
            raise UserError(f"the text model {self.name} has changed since this run was trained: train again")
        return network


def text_width(name: str) -> int:
    return len(_network(TextEncoder.named(name).name).probe)


class _Network:
    def __init__(self, name: str, files: tuple[bytes, ...]) -> None:
        self.name, self.files, self.model = name, files, _loaded(name)
        self.probe = self.encoded([_PROBE], torch.device("cpu"))[0]

    @functools.cached_property
    def digest(self) -> str:
        """A name for all that the features depend on. The probe shows a change on the hub."""
        return cache.digest_of(
            self.model, (self.name, self.files, str(self.model), self.probe.round(3).tolist())
        )

    def encoded(self, texts: list[str], device: torch.device) -> np.ndarray:
        with _ONE_AT_A_TIME:
            return self.model.encode(texts, device=str(device), show_progress_bar=False).astype(np.float32)

    def count_cut(self, texts: Sequence[str]) -> int:
        """How many of the texts have more tokens than the model reads."""
        from transformers import PreTrainedTokenizerBase

        tokenizer, count = getattr(self.model, "tokenizer", None), 0
        if not isinstance(tokenizer, PreTrainedTokenizerBase) or not self.model.max_seq_length:
            return 0  # a bag of words or static vectors
        prompt, most = self.model.prompts.get(self.model.default_prompt_name, ""), self.model.max_seq_length
        # A token takes a byte or more, but for the few that the tokenizer adds.
        long = [prompt + text for text in texts if len((prompt + text).encode()) + 8 > most]
        for start in range(0, len(long), _TEXTS_AT_ONCE):
            with _ONE_AT_A_TIME:
                tokens = tokenizer(long[start : start + _TEXTS_AT_ONCE], truncation=True, max_length=most + 1)
            count += sum(len(one) > most for one in tokens["input_ids"])
        return count


_last_network = functools.lru_cache(1)(_Network)


def _network(name: str) -> _Network:
    """A folder's model is loaded again once any of its files has changed."""
    files = sorted(filter(Path.is_file, Path(name).rglob("*"))) if os.path.isdir(name) else []
    with _ONE_AT_A_TIME:
        return _last_network(name, tuple(map(cache.identity_of, files)))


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
