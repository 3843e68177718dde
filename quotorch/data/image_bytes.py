"""A copy of an image file without its metadata, for one whose metadata Pillow refuses."""

import contextlib
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_TIFF_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_TIFF_PIXEL_TAGS = {  # the size, the samples, the strips or tiles, and the settings of each compression
    *(256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320, 338, 339, 347),
    *range(322, 326),
    *range(512, 533),
}
_XMP = b"iTXtXML:com.adobe.xmp\0"


def without_metadata(path: str) -> Iterator[bytes]:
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
