"""A label from the nearest item, or "none of these" beyond a calibrated distance."""

import functools
import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch._util.labels import encode_labels
from quotorch.evaluation._nearest import SAME
from quotorch.runs.calibration import Calibration, Probes, leave_one_out, margins_of, probe, sampled
from quotorch.search.items import Items
from quotorch.search.loaded_run import Data, LoadedRun

_HALF_ROUNDING = 0.02  # allows for features or embeddings that were stored in float16
_USUAL_ODDS, _ODDS_SPREAD = (20.0, 0.0), (20.0, 2.0)  # the prior of the slope and the intercept
_REMEDY = "give --calibration samples of its classes that the model was not trained on, or give --accept 1"


@dataclass(frozen=True)
class Rule:
    threshold: float | None
    odds: Tensor  # the log-odds of a right label are odds[0]·margin + odds[1]


class Classifier:
    def __init__(self, loaded: LoadedRun, gallery: Items) -> None:
        if blank := int((gallery.labels == "").sum()):
            raise UserError(f"classify needs a label for every item of the gallery, and {blank:,} have none")
        self.loaded, self.gallery, self.progress = loaded, gallery, loaded.machine.progress
        self.classes, (self.codes,) = encode_labels(gallery.labels)

    def rule(self, accept: float, calibration: Data | None) -> Rule:
        if isinstance(accept, bool) or not isinstance(accept, Real) or not 0 < accept <= 1:
            raise UserError(f"accept is {accept!r}: give a share above 0 and up to 1, such as 0.95")
        if calibration is not None:
            return self._rule_from(calibration, accept)
        if accept == 1:
            return Rule(None, self._odds)
        if self._stored is None:
            raise UserError(
                f"{self.loaded.run.folder} can't calibrate, as it held nothing out or is from an earlier "
                f"version: train again, or {_REMEDY}"
            )
        # A model draws its training samples together, which takes about the same from each squared distance.
        what = "the gallery is too small to calibrate on: it has {} items with a classmate"
        squared, share = _bound(self._own.distances, accept, what) ** 2, self._trained_share
        if share > 0.01:
            what = "the run's training data was too small to calibrate on: it held out {} samples"
            new = _bound(self._stored.held_out.distances, accept, what)
            gap = new**2 - _bound(self._stored.trained_distances, accept, what) ** 2
            squared = max(squared + share * gap, squared / 4)  # PCA spreads its own samples instead
        if share > 0.5 and self._stored.notes.held_out == "classes":
            raise UserError(
                "the run held out whole classes, so it can't tell how far new samples lie from its training "
                f"data: train with --no-unseen-classes, or {_REMEDY}"
            )
        if 5 * (lone := int((self.codes.bincount() == 1).sum())) > len(self.classes):
            raise UserError(
                f"{lone:,} classes have one item, so nothing shows how far their queries lie: {_REMEDY}"
            )
        return Rule(math.sqrt(squared), self._odds)

    def answers(self, queries: Items, rule: Rule, count: int) -> list[dict[str, Any]]:
        search = self.gallery.search
        distances, rows = search.nearest(queries.vectors, count, progress=self.progress)
        nearest, found = distances[:, 0], self.codes[rows[:, 0]]
        margins = margins_of(search, self.codes, queries.vectors, nearest, found, progress=self.progress)
        confidences = (rule.odds[0] * margins + rule.odds[1]).sigmoid().tolist()
        accepted = (nearest <= (math.inf if rule.threshold is None else rule.threshold)).tolist()
        return [
            {
                "query": str(queries.names[row]),
                "id": str(queries.ids[row]),
                "label": matches[0]["label"] if accepted[row] else None,
                "confidence": confidences[row],
                "threshold": rule.threshold,
                "matches": matches,
            }
            for row, matches in enumerate(self.gallery.matches(distances, rows))
        ]

    def _rule_from(self, data: Data, accept: float) -> Rule:
        read = self.loaded.read(data, labelled=False, split="test if divided", may_lack_ids=True)
        self.loaded.check_labels_agree(self.classes, read.labels)
        items, code = self.loaded.embed(read).items, {label: at for at, label in enumerate(self.classes)}
        codes = torch.tensor([code.get(label, -1) for label in items.labels.tolist()], dtype=torch.long)
        unlabelled = torch.from_numpy(np.asarray(items.labels == ""))
        usable = (codes >= 0) | unlabelled
        if strangers := int((~usable).sum()):
            warnings.warn(f"{strangers:,} calibration samples are of no class of the gallery", stacklevel=5)
        rows = sampled(usable.nonzero()[:, 0], 20_000)
        copies = self.gallery.search.nearest(items.vectors[rows], 1)[0][:, 0] < self._same_within(
            self._own.distances
        )
        if 2 * int(copies.sum()) > len(rows):
            raise UserError(
                "most of the calibration data is in the gallery: give other samples of its classes"
            )
        rows = rows[~copies]
        probes = probe(self.gallery.search, self.codes, items.vectors[rows], codes[rows], self.progress)
        what = "the calibration data is too small: it has {} new samples of the gallery's classes"
        threshold = None if accept == 1 else _bound(probes.distances, accept, what, "give more")
        return Rule(threshold, self._odds if unlabelled.any() else _fitted_odds(probes))

    def _same_within(self, neighbours: Tensor) -> float:
        """The distance below which two embeddings are of one sample, given the distances between neighbours.

        In a tight cluster, other samples lie within the rounding too.
        """
        typical = float(neighbours.median().nan_to_num(math.inf))
        return max(min(max(self.loaded.rounding, _HALF_ROUNDING), typical / 4), SAME / 3)

    @functools.cached_property
    def _stored(self) -> Calibration | None:
        path = self.loaded.run.calibration
        return Calibration.read(path, self.loaded.model.architecture.dim) if path.exists() else None

    @functools.cached_property
    def _own(self) -> Probes:
        return leave_one_out(self.gallery.search, self.codes, self.progress)

    @functools.cached_property
    def _trained_share(self) -> float:
        """The share of the gallery that was trained on, by the stored training embeddings in it."""
        if self._stored is None:
            return 0.0
        training_embeddings = torch.nn.functional.normalize(self._stored.training_embeddings)
        distances, _ = self.gallery.search.nearest(training_embeddings, 1, progress=self.progress)
        found = float((distances < self._same_within(self._stored.trained_distances)).double().mean())
        return min(1.0, found * self._stored.notes.trained_on / len(self.gallery))

    @functools.cached_property
    def _odds(self) -> Tensor:
        is_training_data = self._stored is not None and self._trained_share > 0.5
        return _fitted_odds(self._stored.held_out if self._stored and is_training_data else self._own)


def _bound(distances: Tensor, accept: float, too_few: str, remedy: str = _REMEDY) -> float:
    """The distance that a new sample stays within with a chance of `accept`: the ⌈(n + 1)·accept⌉-th."""
    rank = math.ceil((len(distances) + 1) * accept - 1e-9)
    if rank > len(distances):
        needed = math.ceil(accept / (1 - accept) - 1e-9)
        raise UserError(f"{too_few.format(len(distances))}, and --accept {accept} takes {needed:,}: {remedy}")
    return float(distances.kthvalue(max(rank, 1)).values)


def _fitted_odds(probes: Probes) -> Tensor:
    """Logistic regression of a right label on the margin. The prior decides where there are few probes."""
    inputs = torch.stack([probes.margins, torch.ones_like(probes.margins)], 1).double()
    prior, precision = torch.tensor(_USUAL_ODDS).double(), torch.tensor(_ODDS_SPREAD).double() ** -2
    odds = torch.zeros(2).double()
    for _ in range(25):  # Newton's method
        chances = (inputs @ odds).sigmoid()
        gradient = inputs.T @ (chances - probes.right.double()) + precision * (odds - prior)
        hessian = (inputs.T * chances * (1 - chances)) @ inputs + precision.diag()
        odds = odds - torch.linalg.solve(hessian, gradient)
    return odds
