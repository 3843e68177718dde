"""From an image file to upright RGB. Its metadata never costs its pixels."""

import contextlib
import io
import struct
import sys
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from quotorch._util.errors import UserError
from quotorch.data.image_bytes import without_metadata
from quotorch.data.levels import in_8_bits, white_of

MOST_PIXELS = 120_000_000
DOUBT = "doubt"  # a key of `info`: how a deep image was read, if that may not be how it was meant
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")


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
        return _decoded(path, least)
    except (UserError, Image.DecompressionBombError):
        raise
    except Exception:  # Pillow refuses a file whose metadata is large or malformed
        for content in without_metadata(path):
            with contextlib.suppress(OSError, ValueError, SyntaxError, RuntimeError, struct.error):
                return _decoded(io.BytesIO(content), least)
        raise


def _loaded(source: str | IO[bytes]) -> ImageFile.ImageFile:
    image = Image.open(source, formats=_FORMATS)
    if image.tile and (image.tile[0].codec_name, image.tile[0].args) == ("ppm", ("RGB", 65535)):
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]  # unrounded, as of a PNG
    return image


def _decoded(source: str | IO[bytes], least: int) -> Image.Image:
    with _loaded(source) as image:
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (least, least))
        return upright_rgb(image, source)


def upright_rgb(image: Image.Image, source: str | IO[bytes] | None = None) -> Image.Image:
    """`source` is the image's file, from which all 16 bits of its colours can be read."""
    tags, tiles = getattr(image, "tag_v2", {}), getattr(image, "tile", None) or ()
    is_deep = 16 in tags.get(ExifTags.Base.BitsPerSample, ()) or any(
        str(tile.args).endswith(";16B") or tile.args == ("RGB", 65535) for tile in tiles
    )
    image, doubt = _upright(image), None
    if image.mode[0] in "IF":  # Pillow would clip these to 8 bits unscaled
        grey, doubt = in_8_bits(np.asarray(image, dtype=np.float32), is_float=image.mode == "F")
        zero_is_white = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
        image = Image.fromarray(255 - grey if zero_is_white else grey)
    elif is_deep and image.mode in ("RGB", "RGBA"):
        image, doubt = _deep_colours(image, source)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = image.convert("RGB")
    rgb.info = {DOUBT: doubt} if doubt else {}
    return rgb


def _upright(image: Image.Image) -> Image.Image:
    image = image.copy()  # loading it turns a TIFF upright
    # In place, the pixels are turned before the other tags are written back, which may fail.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _deep_colours(image: Image.Image, source: str | IO[bytes] | None) -> tuple[Image.Image, str | None]:
    """Pillow keeps the high 8 of their 16 bits, which is right unless the levels fill only the low ones."""
    high = np.asarray(image)
    is_lit = ((high[..., :3] >= 64) & (high[..., :3] < high[..., :3].max())).mean() >= 0.01
    if is_lit and (image.mode == "RGB" or high[..., 3].max() >= 64):
        return image, None
    low = None if source is None else _low_bytes(source)
    if low is None:
        return image, "by only the high 8 of its 16 bits"
    levels = high * np.float32(256) + low
    colours, doubt = in_8_bits(levels[..., :3], is_float=False)
    if image.mode == "RGBA":
        opaque = white_of(0, levels[..., 3].max(), is_float=False)
        colours = np.dstack([colours, (levels[..., 3] * (255 / opaque)).round().astype(np.uint8)])
        doubt = doubt or (f"with {opaque:g} as opaque" if opaque < 65535 else None)
    return Image.fromarray(colours), doubt


def _low_bytes(source: str | IO[bytes]) -> np.ndarray | None:
    """Pillow gives these if it is told that the file has the other byte order."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    with _loaded(source) as image:
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2:
            return None
        for place, tile in enumerate(image.tile):
            layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
            bands, _, order = str(layout).partition(";16")
            if bands not in ("RGB", "RGBA", "RGBX", "LA") or order not in other:
                return None
            swapped = "RGBA" if bands == "LA" else f"{bands};16{other[order]}"  # LA has only one order
            image.tile[place] = tile._replace(args=(swapped, *rest))
        low = np.asarray(_upright(image))
    return low[..., [1, 1, 1, 3]] if bands == "LA" else low
