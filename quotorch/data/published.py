"""CUB-200-2011, Cars196 and Stanford Online Products as published, with metric learning's class splits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quotorch._errors import UserError
from quotorch.data.notes import relative_id
from quotorch.data.samples import Samples

Entry = tuple[Path, str, bool]  # an image, its label, and whether it is for training


def read_published(folder: Path, split: str) -> Samples | None:
    """The samples, or None if the folder is none of the three data sets, nor the folder above one."""
    for root in (folder, folder / "CUB_200_2011", folder / "Stanford_Online_Products"):
        for marker, read in _LAYOUTS.items():
            if (root / marker).is_file():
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
    lists = _matlab(root / "cars_annos.mat")
    return _cars_in(root, lists["annotations"], "relative_im_path", lists["class_names"])


def _cars_with_devkit(root: Path) -> Iterator[Entry]:
    names = _matlab(root / "devkit/cars_meta.mat")["class_names"]
    for part, file in [("train", "devkit/cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")]:
        yield from _cars_in(root / f"cars_{part}", _matlab(root / file)["annotations"], "fname", names)


_LAYOUTS = {
    "image_class_labels.txt": _birds,
    "Ebay_train.txt": _products,
    "cars_annos.mat": _cars,
    "devkit/cars_meta.mat": _cars_with_devkit,
}
