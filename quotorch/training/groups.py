"""Ready-made groups for graph consistency: the user, not a sampler, says which samples form a group."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np

from quotorch._errors import UserError
from quotorch._labels import encode_labels
from quotorch.samplers._base import SeededSampler
from quotorch.samplers._classes import Classes, Decks
from quotorch.training.data.samples import Samples, some_of


def in_groups(samples: Samples) -> Samples:
    """Images are in the group that their label begins with, as in ``shop/boots``. All groups must match."""
    if samples.groups is None:
        if samples.features is not None:
            raise UserError("--grouped needs an array `groups` in the .npz, with an entry for each row")
        samples = _grouped_by_folder(samples)
    classes: dict[str, set[str]] = {}
    for group, label in zip(samples.groups or [], samples.labels, strict=True):
        classes.setdefault(group, set()).add(label)
    if len(classes) < 2:
        raise UserError("--grouped needs two groups or more, and the data has one")
    alike = Counter(map(frozenset, classes.values()))
    usual = max(classes, key=lambda group: (alike[frozenset(classes[group])], len(classes[group])))
    for group, held in classes.items():
        faults = [
            f"{verb} {some_of([repr(label) for label in sorted(labels)])}"
            for verb, labels in (("lacks", classes[usual] - held), ("has", held - classes[usual]))
            if labels
        ]
        if faults:
            raise UserError(
                f"the groups' classes don't match: group {group!r} {' and '.join(faults)}, unlike {usual!r}"
            )
    return samples


def _grouped_by_folder(samples: Samples) -> Samples:
    paths = [label.split("/") for label in samples.labels]
    levels = zip(*paths, strict=False)  # unzipping leaves folders around everything
    wrappers = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    stray = [name for name, path in zip(samples.names, paths, strict=True) if len(path) < wrappers + 2]
    if len(stray) == len(samples):
        raise UserError("--grouped needs two groups or more, as folders GROUP/CLASS of images")
    if stray:
        raise UserError(
            f"--grouped needs each image in a folder GROUP/CLASS: move or remove {some_of(stray)}"
        )
    return dataclasses.replace(
        samples,
        labels=["/".join(path[wrappers + 1 :]) for path in paths],
        groups=[path[wrappers] for path in paths],
    )


class ReadyGroupsSampler(SeededSampler):
    """Lays out a batch as `MatchedGroupsSampler` does, with each of its parts from one ready-made group.

    A class gives as many samples as all the batch's groups have of it, up to ``samples_per_class``.
    """

    def __init__(
        self,
        labels: Sequence[str],
        group_of: Sequence[str],
        *,
        groups: int,
        classes_per_batch: int,
        samples_per_class: int,
        seed: int,
    ) -> None:
        classes, (codes,) = encode_labels(labels)
        names, (places,) = encode_labels(group_of)
        Classes(labels).require_count("classes_per_batch", classes_per_batch)
        if groups > len(names):
            raise ValueError(f"groups is {groups}, but the data has {len(names)}: lower it")
        self._cells = Classes(places * len(classes) + codes)
        self._counts = np.minimum(self._cells.sizes, samples_per_class).reshape(len(names), len(classes))
        self._shape = groups, classes_per_batch
        batches = math.ceil(len(labels) / (math.prod(self._shape) * self._counts.mean()))
        super().__init__(batches, seed=seed, rank=None, world_size=None)

    def _draw(self, random: np.random.Generator, count: int) -> Iterator[list[int]]:
        decks, cells = Decks(self._cells, random), np.arange(self._counts.size).reshape(self._counts.shape)
        for _ in range(count):
            sides = zip(cells.shape, self._shape, strict=True)
            chosen = np.ix_(*(random.choice(total, some, replace=False) for total, some in sides))
            counts = self._counts[chosen].min(0)
            yield [
                row
                for group in cells[chosen]
                for cell, samples in zip(group, counts, strict=True)
                for row in decks.deal(cell, samples)
            ]
