"""Images with awkward metadata, and with more than 8 bits."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from quotorch.data.decoding import open_image
from quotorch.data.images import Preprocessing, check_images
from tests.data_sets import picture

PHOTO = picture(0, 0)
GREY = np.array(PHOTO.convert("L"))
GREY[0, 0] = 255


def read(path):
    return np.asarray(open_image(str(path), least=100)).astype(int)


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_every_orientation_is_turned_as_pillow_turns_it(suffix, orientation, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[274] = orientation
    PHOTO.save(path, exif=exif)
    assert np.array_equal(read(path), ImageOps.exif_transpose(Image.open(path)))


def test_a_tag_of_the_wrong_type_costs_neither_the_pixels_nor_the_turn(tmp_path):
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    PHOTO.save(tmp_path / "odd.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    PHOTO.save(tmp_path / "clean.jpg")
    assert np.array_equal(read(tmp_path / "odd.jpg"), np.rot90(read(tmp_path / "clean.jpg"), -1))


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"iCCP", b"big\0\0" + zlib.compress(bytes(2**21))),
        chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(2**21))),
        chunk(b"tEXt", b"note\0text")[:-1] + b"?",
        chunk(b"pHYs", b"\1"),
        chunk(b"eXIf", b"rubbish"),
    ],
    ids=["profile", "text", "checksum", "short", "exif"],
)
@pytest.mark.parametrize("place", [33, -12], ids=["before", "after"])
def test_a_png_is_read_whatever_its_other_chunks_hold(extra, place, tmp_path):
    PHOTO.save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:place] + extra + path.read_bytes()[place:])
    assert np.array_equal(read(path), PHOTO)
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


@pytest.mark.parametrize("segment", [b"\xe0JFIF", b"\xe2ICC_PROFILE\0", b"\xe2MPF\0II", b"\xe1Exif\0\0II*"])
def test_a_jpeg_is_read_whatever_its_other_segments_hold(segment, tmp_path):
    PHOTO.save(path := tmp_path / "a.jpg")
    expected, content = read(path), path.read_bytes()
    odd = b"\xff" + segment[:1] + struct.pack(">H", len(segment) + 1) + segment[1:]
    path.write_bytes(content[:2] + odd + content[2:])
    assert np.array_equal(read(path), expected)


@pytest.mark.parametrize("white", [1.0, 255.0, 65535.0])
def test_floats_that_overshoot_white_are_clipped(white, tmp_path):
    levels = (GREY / 255 * white).astype(np.float32)
    levels[0, 0] *= 1.002
    Image.fromarray(levels).save(tmp_path / "a.tiff")
    assert np.array_equal(read(tmp_path / "a.tiff")[..., 0], GREY)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_fewer_bits_within_sixteen(bits, suffix, tmp_path, recwarn):
    Image.fromarray((GREY / 255 * (2**bits - 1)).round().astype(np.uint16)).save(
        path := tmp_path / f"a.{suffix}"
    )
    assert np.array_equal(read(path)[..., 0], GREY)
    check_images([str(path)], progress=False)
    assert [f"a.{suffix} as {bits} bits" in str(one.message) for one in recwarn] == [True] * (bits < 16)


@pytest.mark.parametrize("levels", [GREY / 128 - 1, GREY / 50, np.where(GREY > 99, np.nan, 0.5)])
def test_levels_that_could_mean_anything_are_refused(levels, tmp_path):
    Image.fromarray(levels.astype(np.float32)).save(tmp_path / "a.tiff")
    with pytest.raises(ValueError, match=r"a\.tiff: its levels run from"):
        read(tmp_path / "a.tiff")


def test_ten_bits_of_colour_are_refused(tmp_path):
    rows = (np.array(PHOTO).astype(int) * 4).astype(">u2")
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *PHOTO.size, 16, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))
    with pytest.raises(ValueError, match=r"a\.png: .* nearly black"):
        read(tmp_path / "a.png")


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_an_image_is_prepared_as_timm_prepares_it(crop_mode, interpolation):
    from timm.data import create_transform

    image, mean = picture(1, 1, (16, 8)).resize((128, 64), Image.Resampling.NEAREST), (0.4, 0.4, 0.4)
    options = {"crop_mode": crop_mode, "interpolation": interpolation}
    expected = create_transform(32, crop_pct=1.0, mean=mean, normalize=False, **options)(image)
    ours = Preprocessing(32, 1.0, mean, mean, **options).centered(image)
    inside = slice(10, 22) if crop_mode == "border" else slice(None)  # timm pads after it has resized
    assert (ours.int() - expected.int())[:, inside, 2:-2].abs().max() <= 1
    assert (ours[:, 0] - expected[:, 0].int()).abs()[:, 2:-2].max() <= 1
