"""Ready-made groups for graph consistency: the user, not a sampler, says which samples form a group."""

import dataclasses
from collections import Counter
from itertools import takewhile

from quotorch._util.errors import UserError
from quotorch.data.samples import Samples, some_of


def in_groups(samples: Samples) -> Samples:
    """The samples with their groups, which must all have the same classes.

    An image's group is the first folder of its label: `shop` for `shop/boots`.
    """
    if samples.groups is None:
        if samples.kind != "images":
            raise UserError("--grouped needs an array `groups` in the .npz, with an entry for each row")
        samples = grouped_by_folder(samples)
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


def grouped_by_folder(samples: Samples) -> Samples:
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
