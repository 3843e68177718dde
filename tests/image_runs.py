"""Fixtures for runs on images. Their backbones are random, so nothing is downloaded."""

import socket

import pytest
import timm
import torchvision

from quotorch.models.backbones import Backbone
from tests.data_sets import report_of, write_images

CLASSES = ["<img src=x onerror=alert(1)>", "$\\frac{$ {{ 7*7 }}", "bée 蜂", "dog"]
FROZEN = ["--backbone", "test_resnet.r160_in1k", "--image-size", 32, "--dim", 8, "--epochs", 3]
FROZEN += ["--precision", "float32"]  # as `qt.load` computes, and not a GPU by default


@pytest.fixture(autouse=True, scope="module")
def _no_downloads():
    def connect_locally(self, address, connect=socket.socket.connect):
        """A loader's workers, which a GPU has by default, hand tensors over through a socket file."""
        assert self.family not in (socket.AF_INET, socket.AF_INET6), "something used the network"
        connect(self, address)

    create, get = timm.create_model, torchvision.models.get_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", lambda name, pretrained=False, **more: create(name, **more))
        patch.setattr(torchvision.models, "get_model", lambda name, weights, **more: get(name, **more))
        patch.setattr(socket.socket, "connect", connect_locally)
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
        Backbone,
        "view",
        lambda self, x: counts.append(0 if x.is_meta else len(x) * bool(x.any())) or view(self, x),
    )
    return counts
