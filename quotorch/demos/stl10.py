"""STL-10, from torchvision or from folders, as small images with pixels in [0, 1]."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch._util.labels import encode_labels
from quotorch.data import read_samples
from quotorch.data.folders import is_divided, is_of_images
from quotorch.data.images import Preprocessing
from quotorch.data.samples import some_of
from quotorch.demos.data import Split, leaving_nothing_if_it_fails

_STEPS = Preprocessing(40, 1.0, (0.0,) * 3, (1.0,) * 3)  # a little larger than the net's crops
_MOST_CLASSES = 20  # that the picture has colours for
_MOST_IMAGES = 100_000  # 2 GB of pixels


def stl10(folder: Path) -> Split:
    if folder.resolve().name == "stl10_binary":
        return _from_torchvision(folder.resolve().parent)
    places = [place for place in (folder / "stl10", folder) if place.is_dir()]
    for place in places:
        if (place / "stl10_binary/train_X.bin").exists():
            return _from_torchvision(place)
        if is_divided(place):
            return _from_folders(place)
    for place in filter(is_of_images, places):
        raise UserError(
            f"{place} holds images, but no train and test folders of class folders: "
            "give --data the folder with those two, or a new one to download STL-10 to"
        )
    return _from_torchvision(folder)


def _from_folders(folder: Path) -> Split:
    train, test = (read_samples(folder, split=part) for part in ("train", "test"))
    classes, codes = encode_labels(train.labels, test.labels)
    unseen = sorted(set(test.labels) - set(train.labels))
    if unseen:
        raise UserError(
            f"the test folder has classes that the train folder lacks: {some_of(list(map(repr, unseen)))}. "
            "The demo classifies; `quotorch train` is for unseen classes"
        )
    if len(classes) < 2:
        raise UserError(f"{folder} has only the class {classes[0]!r}: the demo needs two or more")
    if len(classes) > _MOST_CLASSES or len(train) + len(test) > _MOST_IMAGES:
        raise UserError(
            f"{folder} has {len(train) + len(test):,} images of {len(classes)} classes: the demo takes up to "
            f"{_MOST_IMAGES:,} of {_MOST_CLASSES}, and `quotorch train` takes more"
        )
    if len(train) == len(classes) or len(test) < 2:
        raise UserError(f"{folder} has too few images: give two of a class to train on, and two to test")
    pixels = [_pixels(map(_STEPS.open, part.names)) for part in (train, test)]
    return Split(pixels[0], codes[0], pixels[1], codes[1], classes)


def _from_torchvision(folder: Path) -> Split:
    from torchvision.datasets import STL10

    try:
        with leaving_nothing_if_it_fails(folder), contextlib.redirect_stdout(sys.stderr):
            train, test = (STL10(str(folder), split=part, download=True) for part in ("train", "test"))
    except (RuntimeError, OSError, ValueError) as error:
        raise UserError(
            f"{folder} holds no whole STL-10, and its 2.6 GB could not be downloaded there: connect to the "
            "internet, or give --data a folder with stl10_binary, or with train and test folders of classes"
        ) from error
    pixels = [_pixels(image for image, _ in part) for part in (train, test)]
    labels = [torch.as_tensor(part.labels).long() for part in (train, test)]
    # The names are in a file that torchvision can do without.
    classes = getattr(train, "classes", Split.classes)
    return Split(pixels[0], labels[0], pixels[1], labels[1], classes)


def _pixels(images: Iterable[Image.Image]) -> Tensor:
    return torch.stack([_STEPS.centered(image) for image in images]) / 255
