import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

from quotorch.data import read_samples
from quotorch.data.decoding import open_image
from quotorch.data.images import check_images
from tests.data_sets import picture, write_images


def listed(samples, root):
    return [
        (Path(name).relative_to(root).as_posix(), label)
        for name, label in zip(samples.names, samples.labels, strict=True)
    ]


def test_folders_at_any_depth_with_clutter(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café crème")
    write_images(tmp_path, ["greek/alpha", "latin/alpha", decomposed, "__MACOSX/x", ".git"], 1)
    (tmp_path / "greek/alpha/0.png").rename(tmp_path / "greek/alpha/0.PNG")
    (tmp_path / "empty").mkdir()
    (tmp_path / "latin/loop").symlink_to(tmp_path)
    for name in (".DS_Store", "latin/alpha/._0.png", "latin/Thumbs.db", "latin/alpha/1.heic", "cover.png"):
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match="skipped") as caught:
        samples = read_samples(tmp_path)
    assert samples.labels == ["café crème", "greek/alpha", "latin/alpha"]
    assert [Path(str(one.message)).name for one in caught] == ["1.heic", "cover.png"]


def test_train_and_test_folders_divide_the_data_but_a_class_of_trains_does_not(tmp_path):
    write_images(tmp_path / "divided", ["train/a", "train/b", "Test/a"], 1)
    splits = {
        split: read_samples(tmp_path / "divided", split=split).labels for split in ("train", "test", "all")
    }
    assert splits == {"train": ["a", "b"], "test": ["a"], "all": ["a", "a", "b"]}
    write_images(tmp_path / "vehicles", ["car", "train"], 1)
    assert read_samples(tmp_path / "vehicles", split="train").labels == ["car", "train"]


@pytest.fixture
def table(tmp_path):
    write_images(tmp_path, ["a b", "é"], 1)

    def read(content):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return listed(read_samples(tmp_path / "t.csv"), tmp_path)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na b/0.png,007\né/0.png,NA\n",
        "\ufeffLabel ;File Name\r\nNA;é/0.png\r\n;\r\n 007 ; a b\\0.png \r\n",
        "sep=;\nMy photos;\n\npath;species\na b/0.png;007\né/0.png;NA",
        'a b/0.png\t007\n"e\u0301/0.png"\tNA\n',
        ",image,kind\n0,a b/0.png,007\n1,é/0.png,NA\n2,é/0.png,NA\n",
        'note,path,class,,\n"x, y",a b/0.png,007,,\nnote,path,class,,\n,é/0.png,NA,,\n',
    ],
)
def test_tables_as_people_save_them(table, text):
    assert table(text) == [("a b/0.png", "007"), ("é/0.png", "NA")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\né/0.png,x".encode("cp1252"), "CSV UTF-8"),
        ("path,label\né/0.png,x".encode("utf-16"), "CSV UTF-8"),
        ("", "has no rows"),
        ("path,label\né/0.png,\n", "line 2 has no label"),
        ("path,label\né/0,x\né/0.png,x\n", "line 2: 'é/0' is no image"),
        ("path,label\né/1.png,x\n", r"don't exist: é/1.png \(line 2\)"),
        ("path,label\né/0.png,x\né/0.png,y\n", "both 'x' and 'y'"),
        ("path,label\né/0.png,gull, herring\n", "more cells than the header"),
        ("path,genus,species\né/0.png,x,y\n", "Give --label-column"),
    ],
)
def test_an_ambiguous_table_gets_its_cause(table, content, message):
    with pytest.raises(ValueError, match=message):
        table(content)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a user's file was unpickled",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": np.ones((1, 2)), "labels": np.array([Trap()])}, "pickled"),
        ({"features": np.ones((2, 2))}, "lacks an array"),
        ({"features": np.ones(2), "labels": [0, 1]}, r"shape \(2,\)"),
        ({"features": np.ones((2, 2)), "labels": [0]}, "each of the 2 rows"),
        ({"features": [[1, 2], [np.nan, 1]], "labels": [0, 1]}, "first row 1"),
        ({"features": np.ones((2, 2)), "labels": [0.5, 1]}, "fractions"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        read_samples(tmp_path / "x.npz")


def test_arrays_under_other_names_and_types(tmp_path):
    np.savez(tmp_path / "x.npz", X=np.eye(2, dtype=">i2"), y=[[3.0], [-1.0]])
    samples = read_samples(tmp_path / "x.npz")
    assert (samples.features.tolist(), samples.labels) == ([[1, 0], [0, 1]], ["3", "-1"])


def birds(root):
    (root / "CUB_200_2011").mkdir()
    (root / "CUB_200_2011/images.txt").write_text("1 100.Pelican/a.jpg\n2 101.Pewee/b.jpg\n")
    (root / "CUB_200_2011/image_class_labels.txt").write_text("1 100\n2 101\n")
    return ("CUB_200_2011/images/100.Pelican/a.jpg", "100.Pelican"), (
        "CUB_200_2011/images/101.Pewee/b.jpg",
        "101.Pewee",
    )


def products(root):
    for part, line in [
        ("train", "1 1 1 bicycle_final/a_0.JPG"),
        ("test", "59552 11319 1 bicycle_final/b_0.JPG"),
    ]:
        (root / f"Ebay_{part}.txt").write_text(f"image_id class_id super_class_id path\n{line}\n")
    return ("bicycle_final/a_0.JPG", "1"), ("bicycle_final/b_0.JPG", "11319")


CAR_NAMES = np.array([[f"car {number}" for number in range(1, 197)]], dtype=object)


def annotations(field, *cars):
    rows = [[(name, np.uint8(number), np.uint8(number == 98)) for name, number in cars]]
    return np.array(rows, dtype=[(field, object), ("class", object), ("test", object)])


def cars(root):
    both = annotations("relative_im_path", ("car_ims/1.jpg", 98), ("car_ims/2.jpg", 99))
    scipy.io.savemat(root / "cars_annos.mat", {"annotations": both, "class_names": CAR_NAMES})
    return ("car_ims/1.jpg", "car 98"), ("car_ims/2.jpg", "car 99")


def cars_with_devkit(root):
    (root / "devkit").mkdir()
    scipy.io.savemat(root / "devkit/cars_meta.mat", {"class_names": CAR_NAMES})
    scipy.io.savemat(
        root / "devkit/cars_train_annos.mat", {"annotations": annotations("fname", ("1.jpg", 99))}
    )
    scipy.io.savemat(
        root / "cars_test_annos_withlabels.mat", {"annotations": annotations("fname", ("1.jpg", 98))}
    )
    return ("cars_test/1.jpg", "car 98"), ("cars_train/1.jpg", "car 99")


def cars_nested_twice(root):
    cars_with_devkit(root)
    for folder in ("car_devkit", "cars_train/cars_train", "cars_test/cars_test"):
        (root / folder).mkdir(parents=True)
    (root / "devkit").rename(root / "car_devkit/devkit")
    return ("cars_test/cars_test/1.jpg", "car 98"), ("cars_train/cars_train/1.jpg", "car 99")


def test_cars_without_their_test_labels_say_so(tmp_path):
    cars_nested_twice(tmp_path)
    (tmp_path / "cars_test_annos_withlabels.mat").unlink()
    with pytest.raises(ValueError, match=r"cars_test_annos_withlabels\.mat is missing"):
        read_samples(tmp_path)


def cars_with_devkit_twice(root):
    expected = cars_nested_twice(root)
    (root / "car_devkit").rename(root / "devkit")
    return expected


@pytest.mark.parametrize("wrapper", ["", "download/unpacked"])
@pytest.mark.parametrize(
    "layout", [birds, products, cars, cars_with_devkit, cars_nested_twice, cars_with_devkit_twice]
)
def test_published_layouts_have_their_standard_class_splits(tmp_path, layout, wrapper):
    (root := tmp_path / wrapper).mkdir(parents=True, exist_ok=True)
    for split, entry in zip(("train", "test"), layout(root), strict=True):
        assert listed(read_samples(tmp_path, split=split), root) == [entry]


def test_published_images_without_their_lists_say_so(tmp_path):
    write_images(tmp_path / "cars", ["cars_train/cars_train", "cars_test/cars_test"], 1)
    with pytest.raises(ValueError, match=r"cars_meta\.mat is missing"):
        read_samples(tmp_path / "cars")
    assert len(read_samples(tmp_path / "cars", labelled=False, exact_labels=True)) == 2
    for label, missing in [
        ("images/002.Laysan_Albatross", "image_class_labels"),
        ("mug_final", "Ebay_train"),
    ]:
        write_images(tmp_path / missing, [label], 1)
        with pytest.warns(UserWarning, match=f"without {missing}.txt"):
            read_samples(tmp_path / missing)


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100, subsampling=0)


def hidden_under_transparency(image, path):
    pixels = np.array(image.convert("RGBA"))
    pixels[:4] = 0
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.png", lambda image, path: image.convert("L").save(path)),
        (
            "deep.png",
            lambda image, path: Image.fromarray(np.array(image)[..., 0].astype(np.uint16) * 257).save(path),
        ),
        (
            "float.tif",
            lambda image, path: Image.fromarray(np.array(image)[..., 0] / np.float32(255)).save(path),
        ),
        ("palette.gif", lambda image, path: image.convert("L").convert("P").save(path)),
        ("alpha.png", hidden_under_transparency),
        ("cmyk.JPG", lambda image, path: image.convert("CMYK").save(path, quality=100)),
        ("turned.jpg", turned),
        ("misnamed.jpg", lambda image, path: image.save(path, "PNG")),
    ],
)
def test_every_kind_of_image_gives_the_clean_pixels(tmp_path, name, save):
    clean = picture(0, 0).convert("L").convert("RGB")
    clean.paste("white", (0, 0, 40, 4))
    save(clean, tmp_path / name)
    read = np.array(open_image(str(tmp_path / name), least=100))
    assert np.abs(read.astype(int) - np.array(clean)).max() <= 2


def png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">II5B", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


def test_bad_images_are_all_named(tmp_path):
    picture(0, 0, (400, 400)).save(tmp_path / "good.jpg")
    contents = {
        "cut.jpg": (tmp_path / "good.jpg").read_bytes()[:2000],
        "text.png": b"<html>",
        "large.png": png_header(11_000, 11_000),
        "absurd.png": png_header(10**6, 10**6),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    expected = r"4 bad.*cut.jpg.*truncated.*text.png: it is no image.*large.png has more than 120.*absurd"
    with pytest.raises(ValueError, match=expected):
        check_images([str(tmp_path / name) for name in ("good.jpg", *contents)], progress=False)


def test_test_images_are_never_trained_on_in_silence(tmp_path):
    write_images(tmp_path / "wrapped/birds", ["train/a", "test/b"], 1)
    assert read_samples(tmp_path / "wrapped", split="train").labels == ["a"]
    (tmp_path / "wrapped/t.csv").write_text(
        "path,kind,split\nbirds/train/a/0.png,a,Train\nbirds/test/b/0.png,b,test"
    )
    assert [read_samples(tmp_path / "wrapped/t.csv", split=part).labels for part in ("train", "test")] == [
        ["a"],
        ["b"],
    ]
    for name, folders in [("odd", ["x/train/a", "x/test/a", "y/a"]), ("search", ["train/a", "query/a"])]:
        with pytest.raises(ValueError, match="named like parts"):
            read_samples(write_images(tmp_path / name, folders, 1), split="train")
