"""A folder of images, whose inner folders are classes, or the parts of divided data."""

import os
import posixpath
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from quotorch._util.errors import UserError
from quotorch.data.labels import AS_WRITTEN
from quotorch.data.notes import relative_id
from quotorch.data.published import check_folder_labels, innermost
from quotorch.data.samples import PART_WORD, PARTS, Samples, is_image_name, some_of

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
_PART_FOLDERS = {  # with Omniglot's
    "train": (*PARTS["train"], "images_background"),
    "test": (*PARTS["test"], "images_evaluation"),
}
_UNREAD_PICTURES = re.compile(
    r"\.(hei[cf]s?|hif|jxl|jp2|j2k|dcm|psd|svg|tga|exr|dng|cr[23]|nef|arw|orf|raf|rw2|pef|srw|raw)"
)


def is_divided(folder: Path) -> bool:
    return bool(_parts_of(folder))


def is_of_images(folder: Path) -> bool:
    """Whether it is one class of images, or class folders, and not a general folder with some pictures."""
    inner = [path for path in _entries(folder) if path.is_dir()] or [folder]
    return all(any(is_image_name(path.name) for path in _entries(one)) for one in inner)


def unwrapped(folder: Path) -> Path:
    """Step into the folder for as long as it holds one folder and nothing else."""
    while len(inner := _entries(folder)) == 1 and inner[0].is_dir():
        (folder,) = inner
    return folder


def read_folder(top: Path, split: str, labelled: bool, *, exact_labels: bool = False) -> Samples:
    roots = _roots(top, split)
    files = [(path, root) for root in roots for path in _files(root, ())]
    images = [
        (path, "/".join(path.relative_to(root).parts[:-1]), roots[root])
        for path, root in files
        if is_image_name(path.name)
    ]
    others = [path for path, _ in files if not is_image_name(path.name)]
    _refuse_unread_pictures(others, {path.with_suffix("") for path, _, _ in images})
    labels, folder = {label for _, label, _ in images}, next(iter(roots)) if len(roots) == 1 else top
    if not images:
        found = f" It holds {some_of(others)}." if others else ""
        raise UserError(f"{folder} holds no JPEG, PNG, WebP, TIFF, BMP or GIF images.{found}")
    if labelled:
        check_folder_labels(top, labels)
    if not exact_labels:
        _refuse_parts_as_classes(folder, labels)
    outermost = posixpath.commonpath(list(labels)) if len(labels) > 1 else ""  # unzipping leaves a wrapper
    loose = [path for path, label, _ in images if labelled and label == outermost]
    if len(loose) == len(images):
        raise UserError(f"the images in {folder} have no classes: put each class in a folder, or give a .csv")
    if others:
        warnings.warn(f"skipped, as no image format that is read: {some_of(others)}", stacklevel=1)
    if loose:
        warnings.warn(f"skipped, as in no class folder: {some_of(loose)}", stacklevel=1)
    kept = [one for one in images if one[1] != outermost or not labelled]
    notes = {"id": [relative_id(path, top) for path, _, _ in kept]}
    if top not in roots:
        notes["split"] = [part for _, _, part in kept]
    return Samples.of_images([one[:2] for one in kept], notes)


def _refuse_unread_pictures(others: list[Path], read: set[Path]) -> None:
    """Nothing is lost with a picture that lies beside a readable one of the same name."""
    pictures = [path for path in others if _UNREAD_PICTURES.fullmatch(path.suffix.lower())]
    if lost := [path for path in pictures if path.with_suffix("") not in read and path.stat().st_size]:
        raise UserError(
            f"these pictures are in a format that is not read: {some_of(lost)}. "
            "Convert them to JPEG or PNG, or move them out of the folder"
        )


def _refuse_parts_as_classes(folder: Path, labels: set[str]) -> None:
    """A folder with a word such as "test" in its name is a part, if its neighbours or its classes agree."""
    inner: dict[tuple[str, ...], dict[str, set[str]]] = {}  # for each folder, the classes in each of its own
    for names in (label.split("/") for label in sorted(labels)):
        for depth, name in enumerate(names):
            inner.setdefault(tuple(names[:depth]), {}).setdefault(name, set()).update(names[depth + 1 :][-1:])
    for above, classes in inner.items():
        rests = {name: PART_WORD.sub("", name).lower() for name in classes if PART_WORD.search(name)}
        nested = [name for name in rests if classes[name]]
        if len(nested) > 1 or (len(rests) == len(classes) > 1 == len(set(rests.values()))):
            parts = nested or list(rests)
        else:  # alone, "train" may be a vehicle
            parts = [
                name
                for name in nested
                if name.lower() != "train"
                and any(
                    other != name and (not rests[name] or classes[name] & its)
                    for other, its in classes.items()
                )
            ]
        if parts:
            paths = [str(folder.joinpath(*above, name)) for name in parts]
            paths.sort(key=lambda path: not re.search("train|gallery", Path(path).name.lower()))
            raise UserError(
                f"{some_of(paths)}: these folders are named like parts of a data set, and would count as "
                f"classes. Give the folder of one part, such as {paths[0]}, or name the parts train and "
                f"test, with the classes inside. If they are classes, give {AS_WRITTEN}"
            )


def _roots(folder: Path, split: str) -> dict[Path, str]:
    """The folders whose inner folders are the classes, each with its part."""
    parts = _parts_of(folder)
    if not parts:
        return {folder: ""}
    if split != "all":
        chosen = next((path for path, part in parts.items() if part == split), None)
        if chosen is None:
            raise UserError(f"{folder} has a train folder and no test folder: name the folder to score")
        return {innermost(chosen): split}
    for other in _entries(next(iter(parts)).parent):
        if (
            other not in parts
            and other.is_dir()
            and any(is_image_name(one.name) for one in _files(other, ()))
        ):
            raise UserError(
                f"{other} is neither the train nor the test part of {folder}: give one of its folders"
            )
    return {innermost(path): part for path, part in parts.items()}


def _parts_of(folder: Path) -> dict[Path, str]:
    """Folders named train and test that hold class folders divide the data, and are no part of a label."""
    inner = {path.name.lower(): path for path in _entries(folder) if path.is_dir()}
    parts = {inner[name]: part for part, names in _PART_FOLDERS.items() for name in names if name in inner}
    training = [path for path, part in parts.items() if part == "train"]
    if len(inner) == 1 and not training:  # a wrapper, as unzipping leaves
        (only,) = inner.values()
        return {} if only.is_symlink() else _parts_of(only)
    is_a_class = len(training) == len(parts) < len(inner)  # "train" among other vehicles
    has_classes = training and all(any(map(Path.is_dir, _entries(part))) for part in training)
    return parts if has_classes and not is_a_class else {}


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in _CLUTTER
    )


def _files(folder: Path, above: tuple[str, ...]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real not in above:  # a link may lead back up
        for path in _entries(folder):
            if path.is_dir():
                yield from _files(path, (*above, real))
            else:
                yield path
