import json
import struct
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from quotorch.cli import main
from quotorch.demos import data, linear

pytestmark = pytest.mark.usefixtures("_offline_in_a_scratch_folder")


def write_mnist(raw):
    raw.mkdir(parents=True)
    for part, count in [("train", 1000), ("t10k", 60)]:
        labels = (np.arange(count) % 10).astype(np.uint8)
        images = np.random.default_rng(0).integers(0, 40, (count, 28, 28), dtype=np.uint8)
        images[np.arange(count), labels] = 255
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, count, 28, 28) + images.tobytes()
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())


@pytest.mark.slow
def test_digits_demo_beats_untrained_pca():
    output = subprocess.check_output([sys.executable, "-m", "quotorch", "demo", "--json"], text=True)
    report = json.loads(output)
    errors = {name: result["knn_error"] for name, result in report["results"].items()}
    assert list(errors) == ["pca", "plain", "quotient", "stiefel"]
    assert max(errors["quotient"], errors["stiefel"]) < errors["pca"]
    assert len(Image.open(report["picture"]).getcolors(10**6)) > 10


@pytest.mark.parametrize("folder", ["data", "data/MNIST/raw"])
def test_mnist_demo_reads_a_folder(tmp_path, folder):
    write_mnist(tmp_path / "data/MNIST/raw")
    result = CliRunner().invoke(main, ["demo", "mnist", "--data", folder, "--epochs", "1"])
    assert result.exit_code == 0, result.output
    assert "1,000 training and 60 test images" in result.stdout
    assert result.stdout.count("0.00%") == 4


def test_mnist_offline_or_damaged_gets_one_line(tmp_path):
    write_mnist(tmp_path / "cut/MNIST/raw")
    (tmp_path / "cut/MNIST/raw/train-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03")
    for folder, message in [("none", "could not be downloaded"), ("cut", "damaged")]:
        result = CliRunner().invoke(main, ["demo", "mnist", "--data", folder])
        assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
        assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["cut"]


def test_the_demo_computes_where_it_is_told_to(device):
    result = CliRunner().invoke(main, ["demo", "--epochs", "1", "--device", f"{device}:99x"])
    assert result.exit_code != 0
    assert "is not available here" in result.output
    results = linear.compare(
        data.digits().to(device), linear.Recipe(8, 30, 2, {"stiefel": 0.1}), progress=False
    )
    assert results["stiefel"].knn_error < 0.1
