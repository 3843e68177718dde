"""From an image file to upright RGB. Its metadata never costs its pixels."""

import contextlib
import io
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from quotorch._errors import UserError

MOST_PIXELS = 120_000_000
DOUBT = "doubt"  # a key of `info`: how a deep image was read, if that may not be how it was meant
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
_WHITES = tuple(2.0**bits - 1 for bits in (8, 10, 12, 14, 16))
_TIFF_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_TIFF_PIXEL_TAGS = {  # the size, the samples, the strips or tiles, and the settings of each compression
    *(256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320, 338, 339, 347),
    *range(322, 326),
    *range(512, 533),
}
_XMP = b"iTXtXML:com.adobe.xmp\0"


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
        for content in _without_metadata(path):
            with contextlib.suppress(OSError, ValueError, SyntaxError, RuntimeError, struct.error):
                return _decoded(io.BytesIO(content), least)
        raise


def _opened(source: str | IO[bytes]) -> ImageFile.ImageFile:
    image = Image.open(source, formats=_FORMATS)
    if image.tile and (image.tile[0].codec_name, image.tile[0].args) == ("ppm", ("RGB", 65535)):
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]  # unrounded, as of a PNG
    return image


def _decoded(source: str | IO[bytes], least: int) -> Image.Image:
    with _opened(source) as image:
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (least, least))
        return upright_rgb(image, source)


def is_deep_png(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(25)
    return start.startswith(_PNG) and start[24:] == b"\x10"


def upright_rgb(image: Image.Image, source: str | IO[bytes] | None = None) -> Image.Image:
    """`source` is the image's file, from which all 16 bits of its colours can be read."""
    tags, tiles = getattr(image, "tag_v2", {}), getattr(image, "tile", None) or ()
    is_deep = 16 in tags.get(ExifTags.Base.BitsPerSample, ()) or any(
        str(tile.args).endswith(";16B") or tile.args == ("RGB", 65535) for tile in tiles
    )
    image, doubt = _upright(image), None
    if image.mode[0] in "IF":  # Pillow would clip these to 8 bits unscaled
        grey, doubt = _in_8_bits(np.asarray(image, dtype=np.float32), is_float=image.mode == "F")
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
    image.load()  # which itself turns a TIFF upright
    with contextlib.suppress(Exception):  # a tag that can't be read turns nothing
        image = image.transpose(Image.Transpose[_TURNS[image.getexif()[ExifTags.Base.Orientation]]])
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
    colours, doubt = _in_8_bits(levels[..., :3], is_float=False)
    if image.mode == "RGBA":
        opaque = _white_of(0, levels[..., 3].max(), is_float=False)
        colours = np.dstack([colours, (levels[..., 3] * (255 / opaque)).round().astype(np.uint8)])
        doubt = doubt or (f"with {opaque:g} as opaque" if opaque < 65535 else None)
    return Image.fromarray(colours), doubt


def _low_bytes(source: str | IO[bytes]) -> np.ndarray | None:
    """Pillow gives these if it is told that the file has the other byte order."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    with _opened(source) as image:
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


def _in_8_bits(levels: np.ndarray, *, is_float: bool) -> tuple[np.ndarray, str | None]:
    """The levels from 0 to 255, and what is doubtful about that."""
    low, peak = float(levels.min()), float(levels.max())
    second = float(levels.max(where=levels < peak, initial=low))
    is_marked = max(low, 0) < second <= peak / 4  # one level far above the rest: hot pixels, or "no data"
    white = _white_of(low, second if is_marked else peak, is_float=is_float)
    doubt = None
    if (is_marked and peak > white) or white not in ((1, 255, 65535) if is_float else (65535,)):
        doubt = f"with {white:g} as white"
    if _is_dark(levels, white):
        doubt = f"dark, with {white:g} as white"
    return (levels.clip(0, white) * (255 / white)).round().astype(np.uint8), doubt


def _white_of(low: float, peak: float, *, is_float: bool) -> float:
    """No file says which level is white. Take the least usual one that holds the peak."""
    usual = (1.0,) * is_float + _WHITES
    white = next((one for one in usual if peak <= one * (_OVERSHOOT if is_float else 1)), peak)
    unclear = is_float and _OVERSHOOT < peak < _NEARLY_BLACK
    if unclear or not np.isfinite([low, peak]).all() or low < (1 - _OVERSHOOT) * white:
        raise UserError(
            f"its levels run from {low:g} to {peak:g}: scale them to 0 to 1, or save it in 8 bits"
        )
    return white if peak > 0 else usual[-1]


def _is_dark(levels: np.ndarray, white: float) -> bool:
    """Whether 99 % of the levels are under a quarter of white. The two ends may be marks, and don't count."""
    low, peak = levels.min(), levels.max()
    between = (levels > low) & (levels < peak)
    if not between.any():
        return bool(peak < white / 4)
    return bool(np.count_nonzero(between & (levels >= white / 4)) < np.count_nonzero(between) / 100)


def _without_metadata(path: str) -> Iterator[bytes]:
    """The file with only what its pixels need: first with its orientation, and then without."""
    with open(path, "rb") as file:
        start = file.read(12)
    if start[4:] in (b"ftypavif", b"ftypavis"):  # its orientation is no part of its Exif item
        yield Path(path).read_bytes().replace(b"Exif", b"skip", 1)
    for mark, parts in ((_PNG, _png_parts), (_JPEG, _jpeg_parts), (tuple(_TIFF_ORDERS), _tiff_parts)):
        if start.startswith(mark):
            content = Path(path).read_bytes()
            for with_turn in (True, False):
                yield b"".join(parts(content, with_turn))


def _png_parts(content: bytes, with_turn: bool) -> Iterator[bytes]:
    yield _PNG
    start, needed = len(_PNG), (b"IHDR", b"PLTE", b"IDAT", b"IEND", *[b"eXIf"] * with_turn)
    whole_colour = {b"\0": 2, b"\2": 6}.get(content[25:26], 0)  # in bytes, for grey and for RGB
    while start < len(content):
        stop = start + 12 + int.from_bytes(content[start : start + 4], "big")
        body = content[start + 4 : stop - 4]
        if body[:4] in needed or (body[:4] == b"tRNS" and len(body) >= 4 + whole_colour):
            yield content[start:stop]
        elif with_turn and body.startswith(_XMP + b"\1\0\0\0"):  # compressed: keep as much as Pillow takes
            with contextlib.suppress(zlib.error):
                body = _XMP + bytes(4) + zlib.decompressobj().decompress(body[len(_XMP) + 4 :], 2**20)
                yield struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
        elif with_turn and body.startswith(_XMP):
            yield content[start:stop]
        start = stop


def _jpeg_parts(content: bytes, with_turn: bool) -> Iterator[bytes]:
    yield _JPEG
    start = len(_JPEG)
    while content[start : start + 1] == b"\xff" and content[start + 1 : start + 2] != b"\xda":  # the scan
        if content[start + 1 : start + 2] == b"\xff":  # a fill byte
            start += 1
            continue
        stop = start + 2 + int.from_bytes(content[start + 2 : start + 4], "big")
        part = content[start:stop]
        is_metadata = b"\xff\xe0" <= part[:2] <= b"\xff\xef" or part[:2] == b"\xff\xfe"
        names_colours = part[4:9] == b"Adobe" and len(part) >= 16
        if not is_metadata or names_colours or (with_turn and part[4:8] == b"Exif"):
            yield part
        start = stop
    yield content[start:]


def _tiff_parts(content: bytes, with_turn: bool) -> Iterator[bytes]:
    """The first image's list of tags is shortened in place, as the rest is found by its offsets."""
    order, needed = _TIFF_ORDERS[content[:4]], _TIFF_PIXEL_TAGS | ({274} if with_turn else set())
    with contextlib.suppress(struct.error):
        (start,) = struct.unpack_from(order + "I", content, 4)
        (count,) = struct.unpack_from(order + "H", content, start)
        entries = struct.unpack_from("12s" * count, content, start + 2)
        kept = [one for one in entries if struct.unpack_from(order + "H", one)[0] in needed]
        tags = struct.pack(order + "H", len(kept)) + b"".join(kept) + bytes(4)
        yield from (content[:start], tags, content[start + len(tags) :])
