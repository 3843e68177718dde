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
    for root in (
        folder,
        *(_innermost(folder / name) for name in ("CUB_200_2011", "Stanford_Online_Products")),
    ):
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
    images = _innermost(root / "car_ims").parent
    return _cars_in(images, lists["annotations"], "relative_im_path", lists["class_names"])


def _cars_with_devkit(root: Path) -> Iterator[Entry]:
    """Mirrors unpack each archive into a folder of its own name, and put the test labels anywhere."""

    def found(name: str) -> dict[str, Any]:
        places = (root, root / "devkit", root / "car_devkit", root / "car_devkit/devkit")
        for path in (path for place in places for path in sorted(place.glob(f"{name}*.mat"))):
            return _matlab(path)
        raise ValueError(f"{name}.mat is missing")

    names = found("cars_meta")["class_names"]
    for part, file in [("train", "cars_train_annos"), ("test", "cars_test_annos_withlabels")]:
        yield from _cars_in(_innermost(root / f"cars_{part}"), found(file)["annotations"], "fname", names)


def _innermost(folder: Path) -> Path:
    return _innermost(folder / folder.name) if (folder / folder.name).is_dir() else folder


_LAYOUTS = {
    "image_class_labels.txt": _birds,
    "Ebay_train.txt": _products,
    "cars_annos.mat": _cars,
    **{
        f"{folder}/cars_meta.mat": _cars_with_devkit
        for folder in ("devkit", "car_devkit", "car_devkit/devkit")
    },
}
