"""What users wait for: a command in a new process, against importing torch, and a backbone's features."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import quotorch as qt
from benchmarks.timing import median_seconds, print_rows
from quotorch.models.backbones import build_backbone


def _python(*arguments):
    return functools.partial(
        subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True
    )


def _search(folder, data, query, **settings):
    qt.train(data, folder / "run", epochs=1, dim=8, progress=False, **settings)
    qt.search.Index(folder / "run", data, progress=False).save(folder / "index.npz")
    return _python("-m", "quotorch", "search", folder / "run", folder / "index.npz", query)


def backbones(device):
    """Features of 32 images, in each precision."""
    images = torch.rand(32, 3, 224, 224, device=device)
    for name in ("resnet18.a1_in1k", "dinov2-small"):
        backbone = build_backbone(name, pretrained=False, size=None).to(device).eval()

        @torch.no_grad()
        def features(precision, backbone=backbone):
            backbone.precision = getattr(torch, precision)
            backbone(images)

        contenders = {one: functools.partial(features, one) for one in ("bfloat16", "float32")}
        print_rows(f"{name}, 32 images", median_seconds(contenders, rounds=3))


def start_up(_):
    """The searches download ResNet-18 and MiniLM on first use."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, labels, random = Path(scratch), np.arange(40) % 4, np.random.default_rng(0)
        images = [str(folder / f"{row}.png") for row in range(40)]
        for image in images:
            Image.fromarray(random.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(image)
        np.save(folder / "query.npy", random.normal(size=32))
        torch_alone, resnet = _python("-c", "import torch"), "resnet18.a1_in1k"
        helps = {
            f"`quotorch {name}--help`": _python("-m", "quotorch", *name.split(), "--help")
            for name in ("", "train ")
        }
        print_rows("help", median_seconds(helps | {"`import torch`": torch_alone}, rounds=3))
        cases = {
            "features": (
                _search(folder / "f", (random.normal(size=(40, 32)), labels), folder / "query.npy"),
                "import torch",
            ),
            "an image": (
                _search(folder / "i", (images, labels), images[0], backbone=resnet, mirror=False),
                f"import timm, torch; timm.create_model('{resnet}').eval()(torch.rand(1, 3, 224, 224))",
            ),
            "a sentence": (
                _search(folder / "t", ([f"text {row}" for row in range(40)], labels), "a new text"),
                "import sentence_transformers as s; s.SentenceTransformer('all-MiniLM-L6-v2').encode('a')",
            ),
        }
        for name, (search, bare) in cases.items():
            contenders = {"torch and the model alone": _python("-c", bare), "`quotorch search`": search}
            print_rows(f"one search for {name}", median_seconds(contenders, rounds=3))
