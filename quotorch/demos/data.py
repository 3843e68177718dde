"""The demos' data sets, with pixels in [0, 1]."""

import contextlib
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quotorch._util.errors import UserError


@dataclass(frozen=True)
class Split:
    train: Tensor
    train_labels: Tensor
    test: Tensor
    test_labels: Tensor
    classes: Sequence[str] = "0123456789"  # the labels' names

    @classmethod
    def holding_out(cls, inputs: Tensor, labels: Tensor, fraction: float) -> "Split":
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        held = round(fraction * len(labels))
        test, train = order[:held], order[held:]
        return cls(inputs[train], labels[train], inputs[test], labels[test])

    def to(self, device: torch.device) -> "Split":
        tensors = (self.train, self.train_labels, self.test, self.test_labels)
        return Split(*(one.to(device) for one in tensors), classes=self.classes)  # type: ignore[misc, arg-type]


def digits() -> Split:
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return Split.holding_out(torch.tensor(pixels).float() / 16, torch.tensor(labels), 1 / 3)


@contextlib.contextmanager
def leaving_nothing_if_it_fails(folder: Path) -> Iterator[None]:
    """If the work fails, remove whichever of this folder and its parents it made."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield
    except BaseException:
        if new:
            shutil.rmtree(new[0], ignore_errors=True)
        for parent in new[1:]:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise


def mnist(folder: Path) -> Split:
    from torchvision.datasets import MNIST

    # torchvision wants the folder above MNIST/raw, and people point at any of the three.
    for depth, parts in enumerate([("MNIST",), ("MNIST", "raw")]):
        if folder.resolve().parts[-len(parts) :] == parts and not (folder / "MNIST").is_dir():
            folder = folder.resolve().parents[depth]
            break
    try:
        with leaving_nothing_if_it_fails(folder / "MNIST/raw"), contextlib.redirect_stdout(sys.stderr):
            train, test = (MNIST(str(folder), train=part, download=True) for part in (True, False))
    except (RuntimeError, OSError, ValueError, AssertionError, TypeError, KeyError) as error:
        raw = folder / "MNIST" / "raw"
        if len(list(raw.glob("*-ubyte"))) == 4:
            raise UserError(
                f"the MNIST files in {raw} are damaged: delete them to download them again"
            ) from error
        raise UserError(
            f"MNIST is not in {folder} and could not be downloaded there: "
            "connect to the internet, or give --data a folder that holds MNIST/raw"
        ) from error
    return Split(train.data.flatten(1) / 255, train.targets, test.data.flatten(1) / 255, test.targets)
