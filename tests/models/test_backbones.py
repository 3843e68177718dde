"""Backbones give features and not logits, and a stored run keeps the one that it was trained with."""

import json

import pytest
import torch

import quotorch as qt
from quotorch.models import backbones
from quotorch.training import job
from tests.data_sets import report_of

WIDTHS = {
    "alexnet": 4096,
    "convnext_tiny": 768,
    "densenet121": 1024,
    "efficientnet_b0": 1280,
    "googlenet": 1024,
    "inception_v3": 2048,
    "mnasnet0_5": 1280,
    "mobilenet_v3_small": 1024,
    "regnet_x_400mf": 400,
    "resnet18": 512,
    "shufflenet_v2_x0_5": 1024,
    "squeezenet1_0": 512,
    "squeezenet1_1": 512,
    "swin_t": 768,
    "vgg11": 4096,
    "vit_b_32": 768,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDTHS)
def test_each_family_of_torchvision_gives_its_features(name):
    assert backbones.backbone_shape(f"torchvision/{name}", None)[0] == WIDTHS[name]


def test_a_network_with_a_3d_convolution_is_a_backbone_too():
    assert backbones.backbone_shape("lambda_resnet26t", None)[0] == 2048


def test_a_config_decides_the_preprocessing():
    steps = (
        backbones.backbone_shape("resnet18.tv_in1k", None)[1],
        backbones.backbone_shape("convnext_tiny.fb_in22k_ft_in1k_384", 32)[1],
    )
    assert [(one.interpolation, one.crop_mode) for one in steps] == [
        ("bilinear", "center"),
        ("bicubic", "squash"),
    ]


def test_a_run_of_the_first_release_keeps_its_logits_and_its_filter(images, tmp_path, monkeypatch):
    build, line = (
        backbones._from_torchvision,
        ["train", images, "--out", tmp_path, "--epochs", 1, "--no-mirror"],
    )

    def as_released(name, pretrained, size, _):
        network, steps = build(name, pretrained, size, True)
        return network, backbones.Preprocessing(steps.size, steps.crop, steps.mean, steps.std)

    with monkeypatch.context() as patch:
        patch.setattr(backbones, "_from_torchvision", as_released)
        patch.setattr(job, "_save", lambda *_: None)
        report_of(*line, "--backbone", "torchvision/squeezenet1_1", "--image-size", 33, "--dim", 8)
    backbones.backbone_shape.cache_clear()
    assert report_of(*line, "--resume")["features"] == 1000
    stored = json.loads((tmp_path / "run.json").read_text())
    del stored["preprocessing"]["interpolation"], stored["preprocessing"]["crop_mode"]
    (tmp_path / "run.json").write_text(json.dumps(stored))
    model = qt.load(tmp_path)
    assert (model.backbone(torch.rand(1, 3, 33, 33)).shape, model.backbone.preprocessing.interpolation) == (
        (1, 1000),
        "bicubic",
    )
