"""From an image file to the square of pixels that a backbone takes."""

import math
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch._util.progress import Bar
from quotorch.data.decoding import DOUBT, open_image
from quotorch.data.samples import some_of


def check_images(paths: Sequence[str], *, progress: bool) -> set[str]:
    """Decode every image now, cheaply, and name those that fail. Returns those that got a warning."""

    faults: list[str] = []
    doubts: dict[str, str] = {}

    def fault(path: str) -> str | None:
        try:
            if doubt := open_image(path, least=1).info.get(DOUBT):
                doubts[path] = doubt
        except UserError as error:
            return str(error)
        return None

    with (
        ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool,
        Bar(
            total=len(paths), desc="checking", unit="image", disable=not progress, delay=2, leave=False
        ) as bar,
    ):
        for start in range(0, len(paths), 256):
            faults += filter(None, pool.map(fault, paths[start : start + 256]))
            bar.update(len(paths[start : start + 256]))
    if faults:
        raise UserError(faults[0] if len(faults) == 1 else f"{len(faults)} bad images: {some_of(faults, 5)}")
    warn_of_doubts(doubts)
    return set(doubts)


def warn_of_doubts(doubts: Mapping[str, str | None]) -> None:
    """One warning for all these images, given by name with the `DOUBT` of each."""
    if named := sorted(f"{name} ({doubt})" for name, doubt in doubts.items() if doubt):
        message = (
            f"deep images may be read too dark or too bright; if so, save them in 8 bits: {some_of(named)}"
        )
        warnings.warn(message, stacklevel=1)


@dataclass(frozen=True)
class Preprocessing:
    """The central square, `crop` times the shorter side, is resized to `size`, and then standardized.

    Under the `crop_mode` "squash", the crop is that share of each side. Under "border", it is that share
    of the longer side, and what the image doesn't fill gets the mean colour.
    """

    size: int
    crop: float
    mean: Sequence[float]
    std: Sequence[float]
    mirror: bool = False  # whether the features are the mean over the image and its mirror image
    interpolation: Literal["bicubic", "bilinear", "nearest", "lanczos", "box", "hamming"] = "bicubic"
    crop_mode: Literal["center", "squash", "border"] = "center"

    def open(self, path: str) -> Image.Image:
        return open_image(path, least=2 * self.size)

    def centered(self, image: Image.Image) -> Tensor:
        return _pixels(self._square(image))

    def photo(self, image: Image.Image, random: np.random.Generator) -> Tensor:
        """A random crop of half the shorter side's square or more, mirrored half of the time."""
        side, stretch = (
            min(image.size) * math.sqrt(random.uniform(0.5, 1)),
            (4 / 3) ** random.uniform(-0.5, 0.5),
        )
        width, height = min(side * stretch, image.width), min(side / stretch, image.height)
        left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
        box = (left, top, min(left + width, image.width), min(top + height, image.height))
        pixels = _pixels(self._resized(image, box))
        return pixels.flip(2) if random.random() < 0.5 else pixels

    def _square(self, image: Image.Image) -> Image.Image:
        if self.crop_mode == "border":
            colour = tuple(round(255 * one) for one in self.mean)
            image = ImageOps.pad(image, (max(image.size),) * 2, Image.Resampling.NEAREST, colour)
        width, height = image.size if self.crop_mode == "squash" else (min(image.size),) * 2
        left, top = (image.width - self.crop * width) / 2, (image.height - self.crop * height) / 2
        return self._resized(image, (left, top, image.width - left, image.height - top))

    def _resized(self, image: Image.Image, box: tuple[float, float, float, float]) -> Image.Image:
        return image.resize((self.size, self.size), Image.Resampling[self.interpolation.upper()], box)


def _pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def redrawn(batch: Tensor, random: np.random.Generator) -> Tensor:
    """Warp each drawing a little. The batch is also turned and mirrored as one, which makes new classes."""
    batch = batch.rot90(int(random.integers(4)), (2, 3))
    batch = batch.flip(3) if random.random() < 0.5 else batch
    warps = torch.eye(2, 3) + torch.from_numpy(random.uniform(-0.12, 0.12, (len(batch), 2, 3))).float()
    grid = torch.nn.functional.affine_grid(warps, list(batch.shape), align_corners=False)
    return torch.nn.functional.grid_sample(batch, grid, padding_mode="border", align_corners=False)
