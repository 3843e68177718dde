"""A data set's samples by class."""

import numpy as np

from quotorch._torch.default_device import cpu_by_default
from quotorch._util.labels import Labels, encode_labels


class Classes:
    """The classes' sorted `names`, their `sizes`, and the indices of their `members`."""

    def __init__(self, labels: Labels) -> None:
        with cpu_by_default():
            self.names, (codes,) = encode_labels(labels)
        self.sizes = np.bincount(codes.numpy())
        self.members = np.split(np.argsort(codes.numpy(), kind="stable"), np.cumsum(self.sizes)[:-1])

    def __len__(self) -> int:
        return len(self.names)

    def require_count(self, option: str, count: int) -> None:
        if count > len(self):
            raise ValueError(f"{option} is {count}, but the labels have {len(self)} classes: lower it")

    def require_size(self, least: int, *, remedy: str) -> None:
        small = np.flatnonzero(self.sizes < least)
        if len(small):
            others = f" (and {len(small) - 1} more classes are too small)" if len(small) > 1 else ""
            raise ValueError(
                f"class {self.names[small[0]]!r} has {self.sizes[small[0]]} of the {least} samples "
                f"that a batch takes from a class{others}: {remedy}"
            )


class ShuffledClasses:
    """Gives each class's samples in shuffled order, so that all come up before any comes again."""

    def __init__(self, classes: Classes, random: np.random.Generator) -> None:
        self._members = classes.members
        self._random = random
        self._left: list[list[int]] = [[] for _ in classes.members]

    def take(self, code: int, count: int) -> list[int]:
        """The next `count` different samples of a class, or all of them if it has fewer."""
        left = self._left[code]
        if len(left) < count:
            last, fresh = set(left), self._members[code].tolist()
            self._random.shuffle(fresh)
            left[:0] = [row for row in fresh if row not in last]
        return [left.pop() for _ in range(min(count, len(left)))]
