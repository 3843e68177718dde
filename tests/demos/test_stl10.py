import dataclasses
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import STL10

import quotorch as qt
from quotorch.demos import convolutional
from quotorch.demos.comparison import HEADS
from quotorch.demos.stl10 import stl10
from tests.data_sets import picture, refusal, report_of, write_images

pytestmark = pytest.mark.usefixtures("_offline_in_a_scratch_folder")


@pytest.fixture
def folder(tmp_path):
    write_images(tmp_path / "data/stl10/train", count=10)
    write_images(tmp_path / "data/stl10/test", count=3)
    return tmp_path / "data/stl10"


def test_the_demo_gives_the_report_of_the_others(folder):
    report = report_of("demo", "stl10", "--epochs", 3)
    assert list(report["results"]) == ["pca", "plain", "quotient", "stiefel"]
    assert [result["knn_error"] for result in report["results"].values()] == [0, 0, 0, 0]
    assert len(Image.open(report["picture"]).getcolors(10**6)) > 10


def test_torchvisions_files_give_the_pixels_of_the_same_images_in_folders(tmp_path, monkeypatch):
    binary, names = tmp_path / "binary/stl10_binary", ["ant", "bee"]
    binary.mkdir(parents=True)
    for part in ("train", "test"):
        images = [picture(kind, seed, (96, 96)) for kind in range(2) for seed in range(2)]
        np.stack(images).transpose(0, 3, 2, 1).tofile(binary / f"{part}_X.bin")  # column by column
        np.array([1, 1, 2, 2], dtype=np.uint8).tofile(binary / f"{part}_y.bin")
        for place, image in enumerate(images):
            (tmp_path / "folders" / part / names[place // 2]).mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / "folders" / part / names[place // 2] / f"{place}.png")
    monkeypatch.setattr(STL10, "_check_integrity", lambda _: True)
    assert stl10(binary).classes[1] == "1"
    (binary / "class_names.txt").write_text("\n".join(names))
    expected = dataclasses.astuple(stl10(tmp_path / "folders"))
    shutil.copytree(binary, tmp_path / "data/stl10/stl10_binary")
    for place in (binary, binary.parent, tmp_path / "data"):
        *tensors, classes = dataclasses.astuple(stl10(place))
        torch.testing.assert_close(tensors, list(expected[:4]))
        assert classes == names


def test_data_that_does_not_suit_gets_one_line(folder):
    assert "could not be downloaded" in refusal("demo", "stl10", "--data", "nowhere")
    write_images(folder / "test", classes=["eel"])
    assert "'eel'" in refusal("demo", "stl10", "--data", folder)
    shutil.rmtree(folder / "test/eel")
    (folder / "train/ant/0.png").write_bytes(b"no image")
    assert "0.png" in refusal("demo", "stl10", "--data", folder)
    shutil.rmtree(folder / "test")
    assert "no test folder" in refusal("demo", "stl10", "--data", folder)


def test_a_folder_of_images_is_never_taken_for_the_place_of_a_download(folder, tmp_path):
    for place in (folder / "train", folder / "train/ant"):
        assert "no train and test folders" in refusal("demo", "stl10", "--data", place)
    (folder / "stl10_binary").mkdir()
    assert len(stl10(folder).train) == len(list(folder.glob("train/*/*")))
    for part in ("train", "test"):
        write_images(tmp_path / "one" / part, classes=["ant"])
    assert "only the class 'ant'" in refusal("demo", "stl10", "--data", tmp_path / "one")


def test_every_head_has_the_same_start_batches_and_crops(folder):
    still = dataclasses.replace(convolutional.RECIPE, epochs=1, rates=dict.fromkeys(HEADS, 0.0))
    plain, *others = (
        convolutional.trained(stl10(folder), still, kind, seed=1, progress=False) for kind in HEADS
    )
    for other in others:
        torch.testing.assert_close(other.test_embeddings, plain.test_embeddings, atol=1e-3, rtol=0)


def test_the_loss_suits_the_quotient():
    objective = convolutional.ProxyObjective(
        convolutional.five_layers("plain", 8), torch.randn(3, 256)
    ).eval()
    images, labels = torch.rand(6, 3, 40, 40), torch.arange(6) % 3
    before, embeddings = objective(images, labels)
    weight = objective.net[-1].weight
    weight.data = qt.manifolds.Stiefel().random(8, 8) @ weight.data
    after, turned = objective(images, labels)
    torch.testing.assert_close(after, before)
    assert not torch.allclose(turned, embeddings, atol=0.01)
