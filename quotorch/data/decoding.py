"""From an image file to upright RGB. Its metadata never costs its pixels."""

import contextlib
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from quotorch._errors import UserError

MOST_PIXELS = 120_000_000
GUESSED_DEPTH = "guessed_depth"  # a key of `info`, in an image whose levels fill only some of its bits
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_TURNS = dict(
    enumerate(
        (
            "FLIP_LEFT_RIGHT",
            "ROTATE_180",
            "FLIP_TOP_BOTTOM",
            "TRANSPOSE",
            "ROTATE_270",
            "TRANSVERSE",
            "ROTATE_90",
        ),
        2,
    )
)
_OVERSHOOT = 1.25  # resampling takes floats a little past white
_NEARLY_BLACK = 16  # of 255


def open_image(path: str, *, least: int) -> Image.Image:
    """The image, upright and in RGB. A large JPEG is decoded smaller, down to `least` pixels a side."""
    try:
        return _decoded_or_stripped(path, least)
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} has more than {MOST_PIXELS // 10**6} megapixels: scale it down") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise nearly every kind
        reason = "it is no image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"cannot read {path}: {getattr(reason, 'strerror', None) or reason}") from error


def _decoded_or_stripped(path: str, least: int) -> Image.Image:
    try:
        return _decoded(path, least, deep=is_deep_png(path))
    except (UserError, Image.DecompressionBombError):
        raise
    except Exception:  # Pillow refuses a file whose metadata is large or malformed
        for content in _without_metadata(path):
            with contextlib.suppress(OSError, ValueError, SyntaxError, struct.error):
                return _decoded(io.BytesIO(content), least, deep=is_deep_png(path))
        raise


def _decoded(source: str | IO[bytes], least: int, *, deep: bool) -> Image.Image:
    with Image.open(source, formats=_FORMATS) as image:
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            deep = 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
        image.draft(None, (least, least))
        rgb = upright_rgb(image)
        # Of 16 bits of colour, Pillow keeps only the high 8.
        if deep and image.mode[0] not in "IF" and 0 < np.asarray(rgb).max() < _NEARLY_BLACK:
            raise UserError(
                "its colours fill only the low bits of 16, so it is nearly black: save it in 8 bits"
            )
        return rgb


def is_deep_png(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(25)
    return start.startswith(_PNG) and start[24:] == b"\x10"


def upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # which itself turns a TIFF upright
    with contextlib.suppress(Exception):  # a tag that can't be read turns nothing
        image = image.transpose(Image.Transpose[_TURNS[image.getexif()[ExifTags.Base.Orientation]]])
    depth = None
    if image.mode[0] in "IF":  # Pillow would clip these to 8 bits unscaled
        levels = np.asarray(image, dtype=np.float32)
        white = _white_of(levels, is_float=image.mode == "F")
        depth = round(np.log2(white + 1)) if 1 < white < 65535 and (image.mode, white) != ("F", 255) else None
        image = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = image.convert("RGB")
    rgb.info = {GUESSED_DEPTH: depth} if depth else {}
    return rgb


def _white_of(levels: np.ndarray, *, is_float: bool) -> float:
    """No file says which level is white. Take the least usual one that holds the image's peak."""
    low, peak = float(levels.min()), float(levels.max())
    usual = [1.0] * is_float + [2.0**bits - 1 for bits in (8, 10, 12, 14, 16)]
    white = next((one for one in usual if peak <= one * (_OVERSHOOT if is_float else 1)), peak)
    unclear = is_float and _OVERSHOOT < peak < _NEARLY_BLACK
    if unclear or not np.isfinite([low, peak]).all() or low < (1 - _OVERSHOOT) * white:
        raise UserError(
            f"its levels run from {low:g} to {peak:g}: scale them to 0 to 1, or save it in 8 bits"
        )
    return white if peak > 0 else usual[-1]


def _without_metadata(path: str) -> Iterator[bytes]:
    """A PNG or JPEG with only what its pixels need: first with its orientation, and then without."""
    with open(path, "rb") as file:
        start = file.read(len(_PNG))
    if start.startswith((_PNG, _JPEG)):
        content = Path(path).read_bytes()
        for with_exif in (True, False):
            yield b"".join((_png_parts if start == _PNG else _jpeg_parts)(content, with_exif))


def _png_parts(content: bytes, with_exif: bool) -> Iterator[bytes]:
    yield _PNG
    start, needed = len(_PNG), (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", *[b"eXIf"] * with_exif)
    while start < len(content):
        stop = start + 12 + int.from_bytes(content[start : start + 4], "big")
        if content[start + 4 : start + 8] in needed:
            yield content[start:stop]
        start = stop


def _jpeg_parts(content: bytes, with_exif: bool) -> Iterator[bytes]:
    yield _JPEG
    start = len(_JPEG)
    while (
        content[start : start + 1] == b"\xff" and content[start + 1 : start + 2] != b"\xda"
    ):  # up to the scan
        stop = start + 2 + int.from_bytes(content[start + 2 : start + 4], "big")
        part = content[start:stop]
        is_metadata = b"\xff\xe0" <= part[:2] <= b"\xff\xef" or part[:2] == b"\xff\xfe"
        if (
            not is_metadata or part[4:9] == b"Adobe" or (with_exif and part[4:8] == b"Exif")
        ):  # Adobe's names the colours
            yield part
        start = stop
    yield content[start:]
