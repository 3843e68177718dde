"""From an image file to the square of pixels that a backbone takes."""

import math
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from quotorch._errors import UserError
from quotorch.data.samples import some_of

MOST_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_BICUBIC = Image.Resampling.BICUBIC

# Pillow warns from 89 megapixels on, which cameras reach. `open_image` has the limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_image(path: str, *, least: int) -> Image.Image:
    """The image, upright and in RGB. A large JPEG is decoded smaller, down to `least` pixels a side."""
    too_large = f"{path} has more than {MOST_PIXELS // 10**6} megapixels: scale it down"
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (least, least))
            return upright_rgb(image)
    except Image.DecompressionBombError as error:
        raise UserError(too_large) from error
    except Exception as error:  # Pillow's decoders raise nearly every kind
        reason = "it is no image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"cannot read {path}: {getattr(reason, 'strerror', None) or reason}") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow would clip 16 bits, and floats from 0 to 1, to 8 bits unscaled
        levels = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode[0] == "I" else 1 if levels.max() <= 1 else max(255, levels.max())
        image = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def check_images(paths: Sequence[str], *, progress: bool) -> None:
    """Decode every image now, cheaply, and name those that fail."""

    def fault(path: str) -> str | None:
        try:
            open_image(path, least=1)
        except UserError as error:
            return str(error)
        return None

    faults: list[str] = []
    with (
        ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool,
        tqdm(
            total=len(paths), desc="checking", unit="image", disable=not progress, delay=2, leave=False
        ) as bar,
    ):
        for start in range(0, len(paths), 256):
            faults += filter(None, pool.map(fault, paths[start : start + 256]))
            bar.update(len(paths[start : start + 256]))
    if faults:
        raise UserError(faults[0] if len(faults) == 1 else f"{len(faults)} bad images: {some_of(faults, 5)}")


@dataclass(frozen=True)
class Preprocessing:
    """The central square, `crop` times the shorter side, is resized to `size`, and then standardized."""

    size: int
    crop: float
    mean: Sequence[float]
    std: Sequence[float]
    mirror: bool = False  # whether the features are the mean over the image and its mirror image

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
        pixels = _pixels(image.resize((self.size, self.size), _BICUBIC, box))
        return pixels.flip(2) if random.random() < 0.5 else pixels

    def _square(self, image: Image.Image) -> Image.Image:
        side = self.crop * min(image.size)
        left, top = (image.width - side) / 2, (image.height - side) / 2
        return image.resize(
            (self.size, self.size), _BICUBIC, (left, top, image.width - left, image.height - top)
        )


def _pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def redrawn(batch: Tensor, random: np.random.Generator) -> Tensor:
    """Warp each drawing a little. The batch is also turned and mirrored as one, which makes new classes."""
    batch = batch.rot90(int(random.integers(4)), (2, 3))
    batch = batch.flip(3) if random.random() < 0.5 else batch
    warps = torch.eye(2, 3) + torch.from_numpy(random.uniform(-0.12, 0.12, (len(batch), 2, 3))).float()
    grid = torch.nn.functional.affine_grid(warps, list(batch.shape), align_corners=False)
    return torch.nn.functional.grid_sample(batch, grid, padding_mode="border", align_corners=False)
