"""Runs on images: their backbones, the cache, the export and the report."""

import re
import shutil
from html.parser import HTMLParser

import pytest
import torch
from PIL import Image

import quotorch as qt
from quotorch.models.backbones import backbone_shape, build_backbone
from tests.data_sets import TINY_NET, picture, refusal, report_of
from tests.helpers import close, drift
from tests.image_runs import CLASSES, FROZEN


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convnet", "test_vit.r160_in1k", "torchvision/regnet_y_400mf"])
def test_a_plan_knows_a_backbones_shape_without_its_weights(name):
    state = torch.get_rng_state()
    planned = backbone_shape(name, 32)
    assert torch.equal(state, torch.get_rng_state())
    built = build_backbone(name, pretrained=False, size=32).eval()
    assert planned == (built(torch.rand(2, 3, 32, 32)).shape[1], built.preprocessing)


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


def test_a_mirrored_run_embeds_mirror_images_alike_and_classifies(run, images):
    model, image = qt.load(run), picture(0, 99)
    close(*model.embed([image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)]), 1e-3)
    support = [images / name / "0.png" for name in CLASSES]
    assert model.classify(support, CLASSES, [picture(3, 0), picture(1, 0)]) == [CLASSES[3], CLASSES[1]]


@pytest.mark.slow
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
