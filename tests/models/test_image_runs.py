"""Runs on images, and the commands that use a run. Backbones are random: nothing is downloaded."""

import re
import shutil
import socket
from html.parser import HTMLParser

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

import quotorch as qt
from quotorch.training.model import Backbone
from tests.data_sets import TINY_NET, command, picture, refusal, report_of, write_features, write_images
from tests.helpers import close, drift

CLASSES = ["<img src=x onerror=alert(1)>", "$\\frac{$ {{ 7*7 }}", "bée 蜂", "dog"]
FROZEN = ["--backbone", "test_resnet.r160_in1k", "--image-size", 32, "--dim", 8, "--epochs", 3]


@pytest.fixture(autouse=True, scope="module")
def _no_downloads():
    def refuse(*_):
        raise AssertionError("something used the network")

    create, get = timm.create_model, torchvision.models.get_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", lambda name, pretrained=False, **more: create(name, **more))
        patch.setattr(torchvision.models, "get_model", lambda name, weights, **more: get(name, **more))
        patch.setattr(socket.socket, "connect", refuse)
        yield


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), CLASSES)


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    report_of("train", images, "--out", folder, *FROZEN, "--mirror")
    return folder


@pytest.fixture
def seen(monkeypatch):
    """How many images each pass of a backbone took, but for the blank one that finds its width."""
    counts, view = [], Backbone.view
    monkeypatch.setattr(
        Backbone, "view", lambda self, x: counts.append(len(x) * bool(x.any())) or view(self, x)
    )
    return counts


def test_a_table_trains_as_its_folder_does_and_features_are_computed_once(run, images, tmp_path, seen):
    rows = [f'"{path}";"{path.parent.name}"' for path in sorted(images.glob("*/*"), reverse=True)]
    (tmp_path / "list.csv").write_text("\n".join(["path;label", *rows]), encoding="utf-8-sig")
    report_of("train", tmp_path / "list.csv", "--out", tmp_path / "run", *FROZEN, "--mirror")
    assert (tmp_path / "run/model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
    assert sum(seen) == 0


def test_an_unreadable_image_is_named_before_any_work(images, tmp_path, seen):
    shutil.copytree(images, tmp_path / "data")
    (tmp_path / "data/dog/9.jpg").touch()
    assert "dog/9.jpg" in refusal("train", tmp_path / "data", "--out", tmp_path / "run", *FROZEN)
    assert (sum(seen), (tmp_path / "run").exists()) == (0, False)


@pytest.mark.parametrize("name", ["resnet81", "hf-hub:someone/model", "local-dir:.", "torchvision/x"])
def test_only_known_backbones_are_built(images, tmp_path, name):
    assert re.search(
        "unknown backbone|no classifier", refusal("train", images, "--out", tmp_path, "--backbone", name)
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_finetuning_moves_the_backbone_and_keeps_its_statistics(images, tmp_path, precision):
    options = ["--backbone", "torchvision/shufflenet_v2_x0_5", "--image-size", 32, "--dim", 4, "--epochs", 1]
    report_of(
        "train",
        images,
        "--out",
        tmp_path,
        *options,
        "--finetune",
        "--validation",
        0,
        "--precision",
        precision,
    )
    model = qt.load(tmp_path)
    norm = model.backbone.network.conv5[1]
    assert norm.bias.any() or precision == "float16"  # whose first steps only find the scale
    assert not norm.running_mean.any()
    assert drift(model.head.layer.weight) < 1e-5


def test_evaluate_embed_and_load_agree(run, images, tmp_path):
    report_of("embed", run, images, "--out", tmp_path / "e.npz")
    saved = np.load(tmp_path / "e.npz")
    close(qt.load(run).embed(list(saved["paths"])), saved["embeddings"], 1e-3)
    expected = qt.evaluation.retrieval(saved["embeddings"], saved["labels"])
    scores = report_of("evaluate", run, images)
    assert (scores["recall"]["1"], scores["map_at_r"]) == (expected.recall[1], expected.map_at_r)
    assert scores["nmi"] == qt.evaluation.clustering(saved["embeddings"], saved["labels"]).nmi
    assert "trained on" in command("evaluate", run, images).stderr
    episodes = qt.evaluation.few_shot(saved["embeddings"], saved["labels"], ways=3, shots=2, episodes=2000)
    scores = report_of("evaluate", run, images, "--ways", 3, "--shots", 2)
    assert (scores["accuracy"], scores["half_width"]) == (episodes.accuracy, episodes.half_width)
    assert "4 classes" in refusal("evaluate", run, images, "--ways", 5)


def test_a_mirrored_run_embeds_mirror_images_alike_and_classifies(run, images):
    model, image = qt.load(run), picture(0, 99)
    close(*model.embed([image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)]), 1e-3)
    support = [images / name / "0.png" for name in CLASSES]
    assert model.classify(support, CLASSES, [picture(3, 0), picture(1, 0)]) == [CLASSES[3], CLASSES[1]]


def test_search_caches_its_gallery_and_notices_a_changed_image(run, images, tmp_path, seen):
    gallery, query = shutil.copytree(images, tmp_path / "gallery"), tmp_path / "query.png"
    picture(1, 3).save(query)
    best = report_of("search", run, gallery, query, "--picture", tmp_path / "found.png")["results"][0][
        "matches"
    ]
    assert (best[0]["path"], len(best)) == (str(gallery / CLASSES[1] / "3.png"), 5)
    assert Image.open(tmp_path / "found.png").width > 900

    seen.clear()
    (gallery / CLASSES[1] / "3.png").unlink()
    shutil.copy(query, gallery / "dog/0.png")
    assert re.search(r"1 +0\.00\d +dog ", command("search", run, gallery, query).stdout)
    assert sum(seen) == 2  # the changed image, and its mirror image
    assert "one of the images" in refusal("search", run, gallery, query, "--picture", query)
    assert "not an .npz" in refusal("search", run, write_features(tmp_path / "x.npz"), query)


def test_the_onnx_model_takes_any_batch(run, tmp_path):
    import onnxruntime

    report_of("export", run, "--out", tmp_path / "model.onnx")
    pixels = torch.rand(3, 3, 32, 32)
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": pixels.numpy()})
    close(torch.tensor(output), qt.load(run)(pixels), 1e-3)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.sources, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.sources += [value for name, value in attributes if name in ("src", "href", "onerror")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_report_is_self_contained_and_names_stay_text(run):
    page = Page(run / "report.html")
    assert len(page.sources) > 50
    assert all(source.startswith("data:image/") for source in page.sources)
    assert {*CLASSES, "✓ hit", "✗ miss"} <= set(page.texts)


def test_the_report_of_wlmnc_shows_its_weights(images, tmp_path):
    report_of(
        "train",
        images,
        "--out",
        tmp_path,
        *TINY_NET,
        "--method",
        "episodic",
        "--epochs",
        2,
        "--validation",
        0,
    )
    assert "Class weights ω" in Page(tmp_path / "report.html").texts
