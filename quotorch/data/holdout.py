"""The division of the data into a part to train on and a part to judge by."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch.data.samples import Samples, some_of

_MANY_CLASSES = 25
TOO_LITTLE = (
    "there is too little data to hold some out, which takes four classes, or two classes of four samples: "
    "add samples, or pass --validation 0"
)


@dataclass(frozen=True)
class Holdout:
    kind: Literal["classes", "samples", "nothing"]  # with nothing held out, the training rows are judged
    training: Tensor
    validation: Tensor


def without_lone_samples(samples: Samples) -> Samples:
    sizes = Counter(samples.labels)
    lone = [repr(label) for label, size in sizes.items() if size == 1]
    if len(sizes) - len(lone) < 2:
        raise UserError(
            f"training needs two classes of two samples or more, and the data has {len(sizes) - len(lone)}"
            + (f"; these have one sample: {some_of(lone)}" if lone else "")
        )
    if not lone:
        return samples
    warnings.warn(
        f"skipped, as a class of one sample has no pair to learn from: {some_of(lone)}", stacklevel=1
    )
    return samples.paired()


def hold_out(
    codes: Tensor, share: float, seed: int, groups: list[str] | None = None, *, by_classes: bool | None = None
) -> Holdout:
    """Hold out whole classes, to see how unseen ones fare, or some samples of each if there are few.

    `by_classes` decides that instead of the number of classes, where the data allows.
    """
    rows, sizes = torch.arange(len(codes)), codes.bincount()
    if share == 0:
        return Holdout("nothing", rows, rows)
    random = torch.Generator().manual_seed(seed)
    spare = torch.ones(len(codes), dtype=torch.bool)
    if groups is not None:  # every group keeps a sample of every class
        last = {cell: row for row, cell in enumerate(zip(groups, codes.tolist(), strict=True))}
        spare[list(last.values())] = False
    spares = codes[spare].bincount(minlength=len(sizes))
    divisible = (sizes >= 4) & (spares >= 2)  # a pair for each side
    if not (len(sizes) >= _MANY_CLASSES if by_classes is None else by_classes) and divisible.sum() >= 2:
        held = torch.zeros(len(codes), dtype=torch.bool)
        by_class = rows[spare][codes[spare].argsort(stable=True)].split(spares.tolist())
        for code in divisible.nonzero()[:, 0].tolist():
            members, count = by_class[code], max(2, round(share * int(sizes[code])))
            held[members[torch.randperm(len(members), generator=random)[:count]]] = True
        return Holdout("samples", rows[~held], rows[held])
    if len(sizes) < 4:
        raise UserError(TOO_LITTLE)
    held = torch.isin(
        codes, torch.randperm(len(sizes), generator=random)[: max(2, round(share * len(sizes)))]
    )
    return Holdout("classes", rows[~held], rows[held])
