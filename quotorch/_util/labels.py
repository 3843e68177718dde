"""Turns the user's class labels, integers or strings, into the codes 0, 1, 2, …"""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

Labels = Tensor | np.ndarray | Sequence[int] | Sequence[str]


def encode_labels(*label_sets: Labels) -> tuple[list[Any], list[Tensor]]:
    """The sorted classes of all the sets together, and each set as indices into them."""
    lists = [_as_list(labels) for labels in label_sets]
    classes = set().union(*lists)
    if len({isinstance(label, str) for label in classes}) > 1:
        raise ValueError("the labels mix strings and integers: convert them all to one kind")
    code = {label: index for index, label in enumerate(sorted(classes))}
    return list(code), [torch.tensor([code[label] for label in one], dtype=torch.long) for one in lists]


def in_numeric_order(classes: Sequence[Any], codes: Tensor) -> Tensor:
    """The codes, numbered again by value if every class is an integer written as text."""
    if not all(isinstance(label, str) and re.fullmatch(r"-?[0-9]{1,30}", label) for label in classes):
        return codes
    by_value = sorted(range(len(classes)), key=lambda code: int(classes[code]))
    return torch.tensor(by_value, dtype=torch.long).argsort()[codes]


def _as_list(labels: Labels) -> list[Any]:
    if isinstance(labels, Tensor | np.ndarray):
        if labels.ndim != 1:
            raise ValueError(f"labels have shape {tuple(labels.shape)}: give one label a sample, as (n,)")
        values = labels.tolist()
    else:
        values = [label.tolist() if isinstance(label, Tensor | np.generic) else label for label in labels]
    for index, label in enumerate(values):
        if not isinstance(label, int | str | Integral):
            raise ValueError(f"label {index} is {label!r}: labels must be integers or strings")
    return values
