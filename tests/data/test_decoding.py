"""Images with awkward metadata, and with more than 8 bits."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from quotorch._torch.machine import choose_machine
from quotorch.data.decoding import DOUBT, open_image
from quotorch.data.images import Preprocessing, check_images
from quotorch.models import features
from quotorch.models.backbones import build_backbone
from quotorch.models.cache import Cache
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
        chunk(b"tRNS", b"\1"),
    ],
    ids=["profile", "text", "checksum", "short", "exif", "transparency"],
)
@pytest.mark.parametrize("place", [33, -12], ids=["before", "after"])
def test_a_png_is_read_whatever_its_other_chunks_hold(extra, place, tmp_path):
    PHOTO.save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:place] + extra + path.read_bytes()[place:])
    assert np.array_equal(read(path), PHOTO)
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


def test_a_png_is_turned_by_a_large_xmp_chunk(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>' + " " * 2**21, zip=True)
    PHOTO.save(tmp_path / "a.png", pnginfo=notes)
    assert np.array_equal(read(tmp_path / "a.png"), np.rot90(PHOTO, -1))


@pytest.mark.filterwarnings("ignore:Truncated File Read")
@pytest.mark.parametrize(("tag", "entry", "turns"), [(700, (3, 1, 6), -1), (274, (5, 4, 10**8), 0)])
def test_a_tiff_is_read_whatever_its_other_tags_hold(tag, entry, turns, tmp_path):
    PHOTO.save(path := tmp_path / "a.tiff", tiffinfo={274: 6, 700: b"<x/>abc"})
    content = path.read_bytes()
    start = content.index(struct.pack("<H", tag), 10) + 2
    path.write_bytes(content[:start] + struct.pack("<HII", *entry) + content[start + 10 :])
    assert np.array_equal(read(path), np.rot90(PHOTO, turns))


def test_an_avif_is_read_and_turned_whatever_its_exif_holds(tmp_path):
    exif = Image.Exif()
    exif.update({271: "maker", 274: 6})
    PHOTO.save(path := tmp_path / "a.avif", exif=exif, speed=10)
    expected = read(path)
    path.write_bytes(path.read_bytes().replace(b"MM\0*", b"XX\0*").replace(b"II*\0", b"XX*\0"))
    assert np.array_equal(read(path), expected)


@pytest.mark.parametrize("fill", [b"", b"\xff"])
@pytest.mark.parametrize(
    "segment", [b"\xe0JFIF", b"\xe2ICC_PROFILE\0", b"\xe2MPF\0II", b"\xe1Exif\0\0II*", b"\xeeAdobe"]
)
def test_a_jpeg_is_read_whatever_its_other_segments_hold(segment, fill, tmp_path):
    PHOTO.save(path := tmp_path / "a.jpg")
    expected, content = read(path), path.read_bytes()
    odd = fill + b"\xff" + segment[:1] + struct.pack(">H", len(segment) + 1) + segment[1:]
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
    assert [f"a.{suffix} (with {2**bits - 1} as" in str(one.message) for one in recwarn] == [True] * (
        bits < 16
    )


@pytest.mark.parametrize("levels", [GREY / 128 - 1, GREY / 50, np.where(GREY > 99, np.nan, 0.5)])
def test_levels_that_could_mean_anything_are_refused(levels, tmp_path):
    Image.fromarray(levels.astype(np.float32)).save(tmp_path / "a.tiff")
    with pytest.raises(ValueError, match=r"a\.tiff: its levels run from"):
        read(tmp_path / "a.tiff")


def save_deep(levels, path):
    """Pillow writes no colours of 16 bits."""
    (height, width, bands), rows = levels.shape, levels.round().astype(">u2")
    if path.suffix == ".png":
        kind = {1: 0, 2: 4, 3: 2, 4: 6}[bands]
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, kind, 0, 0, 0))
        pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))
    elif path.suffix == ".ppm":
        path.write_bytes(b"P6 %d %d 65535\n" % (width, height) + rows.tobytes())
    else:
        is_packed = path.stem == "packed"  # which another decoder reads
        pixels = zlib.compress(rows.tobytes()) if is_packed else rows.tobytes()
        tags = {256: width, 257: height, 258: 16, 259: 8 if is_packed else 1, 262: 2 if bands == 3 else 0}
        tags |= {273: 110, 277: bands, 279: len(pixels)}
        entries = b"".join(struct.pack(">HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
        path.write_bytes(b"MM\0*\0\0\0\x08\0\x08" + entries + bytes(4) + pixels)


@pytest.mark.parametrize(("bits", "hot"), [(16, 0), (14, 0), (10, 0), (8, 0), (10, 1), (8, 1)])
@pytest.mark.parametrize(
    ("name", "bands"),
    [*(("a.png", bands) for bands in (1, 2, 3, 4)), ("a.ppm", 3), ("a.tiff", 3), ("packed.tiff", 3)],
)
def test_deep_colours_and_hot_pixels(name, bands, bits, hot, tmp_path):
    clean = np.array(PHOTO) if bands > 2 else GREY[..., None].copy()
    clean[0, :2] = 255
    levels = np.dstack([clean, *[np.full_like(GREY, 255)] * (bands % 2 == 0)]) / 255 * (2**bits - 1)
    levels[0, :hot, : clean.shape[2]] = 65535
    save_deep(levels, tmp_path / name)
    image = open_image(str(tmp_path / name), least=100)
    assert (np.asarray(image) == clean).all()
    assert (DOUBT in image.info) == (bits < 16)


@pytest.mark.parametrize("mark", [50, 9999, 3.4e38])
def test_a_mark_for_missing_data_does_not_decide_white(mark, tmp_path):
    levels = (GREY / 255).astype(np.float32)
    levels[-9:] = mark
    Image.fromarray(levels).save(tmp_path / "a.tiff")
    assert np.array_equal(read(tmp_path / "a.tiff")[:-9, :, 0], GREY[:-9])


def test_a_deep_tiff_whose_zero_is_white(tmp_path):
    Image.fromarray((255 - GREY).astype(np.uint16) * 257).save(path := tmp_path / "a.tiff")
    black, white = (struct.pack("<HHIH", 262, 3, 1, zero) for zero in (1, 0))
    path.write_bytes(path.read_bytes().replace(black, white))
    assert np.array_equal(read(path)[..., 0], GREY)


@pytest.mark.parametrize(
    "levels",
    [
        GREY / np.float32(14),
        GREY / np.float32(25500),
        (GREY > 99).astype(np.uint16),
        (GREY // 25).astype(np.uint16),
        np.append([60000, 65535], GREY.ravel()[2:]).reshape(GREY.shape).astype(np.uint16),
    ],
)
def test_a_deep_image_that_comes_out_dark_is_read_and_named(levels, tmp_path):
    Image.fromarray(levels).save(tmp_path / "a.tiff")
    with pytest.warns(UserWarning, match=r"a\.tiff \(dark"):
        check_images([str(tmp_path / "a.tiff")], progress=False)


def test_a_doubtful_image_is_named_even_if_its_features_are_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("QUOTORCH_CACHE", str(tmp_path))
    Image.fromarray(GREY.astype(np.uint16)).save(tmp_path / "a.png")
    backbone = build_backbone("convnet", pretrained=False, size=16)
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"a\.png"):
            features.features_of(backbone, [str(tmp_path / "a.png")], choose_machine("cpu", progress=False))
        monkeypatch.setattr(Cache, "add", None)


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
