"""Finds duplicates: texts that are the same, and features far nearer than chance would put them."""

import math
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from quotorch.evaluation._nearest import ExactSearch
from quotorch.runs.calibration import LOOKED_AT, near_copies, sampled

_CHANCE = 1e-4  # that an ordinary sample has a neighbour within the radius
_LARGEST_RATIO = 0.3  # of the radius to the usual distance between neighbours
_ROUNDING = 3e-3


class SameTexts:
    """Texts that differ only in case, spacing and the marks that end a clause.

    Their features can't tell, as a model reads only the start of a long text, and not every script.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = [
            " ".join(word.rstrip(".,;:!?") for word in text.casefold().split()).strip() for text in texts
        ]

    def across(self, rows: Tensor, others: Tensor, keys: Tensor | None) -> list[tuple[int, int, float]]:
        """As for `Duplicates`."""
        key = [None] * len(self._texts) if keys is None else keys.tolist()
        known: dict[str, dict[int | None, int]] = {}
        for other in others.tolist():
            known.setdefault(self._texts[other], {}).setdefault(key[other], other)
        pairs = []
        for row in rows.tolist():
            same = (
                other
                for its, other in known.get(self._texts[row], {}).items()
                if its is None or its != key[row]
            )
            pairs += [(row, other, 0.0) for other in islice(same, 1)]
        return pairs


class Duplicates:
    def __init__(self, features: Tensor, codes: Tensor, *, progress: bool) -> None:
        centered = features - features.mean(0)
        self._x, self._progress = centered / centered.norm(dim=1).mean().clamp_min(1e-30), progress
        self._radius = self._chance_radius(codes)

    def across(self, rows: Tensor, others: Tensor, keys: Tensor | None) -> list[tuple[int, int, float]]:
        """Each of `rows` that has a duplicate among `others`, that one, and their distance.

        With `keys`, only a duplicate that has another key counts.
        """
        if not (len(rows) and len(others)):
            return []
        search, apart = ExactSearch(self._x[others]), None if keys is None else (keys[rows], keys[others])
        distances, places = search.nearest(self._x[rows], 1, apart=apart, progress=self._progress)
        found = zip(rows.tolist(), others[places[:, 0]].tolist(), distances[:, 0].tolist(), strict=True)
        return sorted((one for one in found if one[2] <= self._radius), key=lambda one: one[2])

    def _chance_radius(self, codes: Tensor) -> float:
        """In d dimensions, a share r^d of the samples has a neighbour within r times the usual distance.

        The ratio of the two nearest distances tells d: its median is 2^(1/d).
        """
        some = sampled(torch.arange(len(self._x)), 1000)
        distances, rows = ExactSearch(self._x).nearest(self._x[some], LOOKED_AT, beyond=_ROUNDING)
        first = near_copies(distances, codes[rows] == codes[some, None], self._x.shape[1])
        padded = torch.nn.functional.pad(distances, (0, 1), value=torch.inf)
        distances = padded.gather(1, first + torch.arange(2))
        distances = distances[distances.isfinite().all(1)]
        if not len(distances):
            return _ROUNDING / 100
        dimensions = math.log(2) / max(float((distances[:, 1] / distances[:, 0]).log().median()), 1e-6)
        ratio = min(_LARGEST_RATIO, _CHANCE ** (1 / dimensions))
        return max(ratio * float(distances[:, 0].median()), _ROUNDING / 100)
