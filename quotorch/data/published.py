"""CUB-200-2011, Cars196 and Stanford Online Products as published, with metric learning's class splits."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quotorch._util.errors import UserError
from quotorch.data.notes import relative_id
from quotorch.data.samples import Samples

Entry = tuple[Path, str, bool]  # an image, its label, and whether it is for training
_DEVKITS = ("", "*devkit/", "*devkit/*devkit/")
_WRAPPERS = re.compile(r"cub[-_]?200([-_]2011)?|stanford[-_]online[-_]products|stanford[-_]cars|cars[-_]?196")
_BIRD = re.compile(r"(.*/)?(images/\d{3}\.[^/]+|001\.Black_footed_Albatross)")
_PRODUCT = re.compile(
    r"(.*/)?(bicycle|cabinet|chair|coffee_maker|fan|kettle|lamp|mug|sofa|stapler|table|toaster)_final"
)


def read_published(folder: Path, split: str) -> Samples | None:
    """The samples, or None if the folder is none of the three data sets, nor a wrapper of one."""
    for root in _roots(folder, 4):
        for pattern, read in _LAYOUTS.items():
            if found := next(root.glob(pattern), None):
                marker = found.relative_to(root)
                try:
                    entries = [
                        entry for entry in read(root) if split in ("all", "train" if entry[2] else "test")
                    ]
                except (ValueError, KeyError, IndexError, TypeError, AttributeError, OSError) as error:
                    raise UserError(f"{root} has {marker}, but its lists are incomplete: {error}") from error
                if not entries:
                    raise UserError(f"{root} has no image in the {split} classes of its standard split")
                notes = {
                    "id": [relative_id(image, folder) for image, _, _ in entries],
                    "split": ["train" if trains else "test" for _, _, trains in entries],
                }
                return Samples.of_images((entry[:2] for entry in entries), notes)
    return None


def check_folder_labels(folder: Path, labels: set[str]) -> None:
    """Say so if these class folders are those of one of the data sets, whose lists were not found."""
    names = {label.rpartition("/")[2] for label in labels}
    if "car_ims" in names or {"cars_train", "cars_test"} <= names:
        missing = "cars_annos.mat" if "car_ims" in names else "devkit/cars_meta.mat"
        raise UserError(
            f"{folder} holds the images of Cars196, but {missing} is missing beside their folders"
        )
    for pattern, name, missing in (
        (_BIRD, "CUB-200-2011", "image_class_labels.txt"),
        (_PRODUCT, "Stanford Online Products", "Ebay_train.txt"),
    ):
        if any(map(pattern.fullmatch, labels)):
            warnings.warn(
                f"{folder} looks like {name} without {missing}: "
                "each folder counts as a class, and the standard split is not used",
                stacklevel=1,
            )


def _roots(folder: Path, depth: int) -> Iterator[Path]:
    """The folder, and those within it that are alone there or have a data set's name."""
    yield folder
    inner = sorted(one for one in folder.iterdir() if not one.name.startswith((".", "__")) and one.is_dir())
    for one in inner:
        if depth and (len(inner) == 1 or _WRAPPERS.fullmatch(one.name.lower())):
            yield from _roots(one, depth - 1)


def _words(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _birds(root: Path) -> Iterator[Entry]:
    classes = {image: int(number) for image, number in _words(root / "image_class_labels.txt")}
    for image, name in _words(root / "images.txt"):
        yield root / "images" / name, name.split("/")[0], classes[image] <= 100


def _products(root: Path) -> Iterator[Entry]:
    for part in ("train", "test"):
        for _, number, _, name in _words(root / f"Ebay_{part}.txt")[1:]:
            yield root / name, number, part == "train"


def _matlab(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        return loadmat(str(path), squeeze_me=True)
    except MatReadError as error:
        raise ValueError(str(error)) from error


def _cars_in(folder: Path, annotations: Any, field: str, names: Any) -> Iterator[Entry]:
    for car in annotations.flat:
        yield folder / str(car[field]), str(names[car["class"] - 1]), car["class"] <= 98


def _cars(root: Path) -> Iterator[Entry]:
    if (root / "cars_train").is_dir() and not (root / "car_ims").is_dir():  # the list is of other files
        return _cars_with_devkit(root)
    lists = _matlab(root / "cars_annos.mat")
    images = innermost(root / "car_ims").parent
    return _cars_in(images, lists["annotations"], "relative_im_path", lists["class_names"])


def _cars_with_devkit(root: Path) -> Iterator[Entry]:
    """Mirrors unpack each archive into a folder of its own name, and put the test labels anywhere."""

    def found(name: str) -> dict[str, Any]:
        for path in (path for place in _DEVKITS for path in sorted(root.glob(f"{place}{name}*.mat"))):
            return _matlab(path)
        raise ValueError(f"{name}.mat is missing")

    names = found("cars_meta")["class_names"]
    for part, file in [("train", "cars_train_annos"), ("test", "cars_test_annos_withlabels")]:
        yield from _cars_in(innermost(root / f"cars_{part}"), found(file)["annotations"], "fname", names)


def innermost(folder: Path) -> Path:
    """An archive may have been unpacked into a folder of its own name."""
    return innermost(folder / folder.name) if (folder / folder.name).is_dir() else folder


_LAYOUTS = {
    "image_class_labels.txt": _birds,
    "Ebay_train.txt": _products,
    "Ebay_test.txt": _products,
    "cars_annos.mat": _cars,
    **{f"{place}cars_meta.mat": _cars_with_devkit for place in _DEVKITS},
}
