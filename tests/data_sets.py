"""Small data sets on disk, and the command line."""

import json

import numpy as np
from click.testing import CliRunner
from PIL import Image

from quotorch.cli import main
from quotorch.runs.folder import Run

QUICK = {"dim": 8, "lr": 0.02, "epochs": 12, "progress": False}
TINY_NET = ["--backbone", "convnet", "--image-size", 16, "--dim", 8]


def picture(kind, seed, size=(40, 32)):
    """A pattern for each kind, under noise."""
    pattern = np.random.default_rng(kind).integers(0, 200, (4, 4, 3))
    noise = np.random.default_rng([kind, seed]).integers(0, 56, (4, 4, 3))
    return Image.fromarray((pattern + noise).astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)


def write_images(folder, classes=("ant", "bee", "cat", "dog"), count=8):
    for kind, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for seed in range(count):
            picture(kind, seed).save(folder / name / f"{seed}.png")
    return folder


def write_features(path, classes=30, count=10, seed=0):
    """Classes differ in 8 quiet directions, and PCA finds 16 loud ones that say nothing."""
    random, labels = np.random.default_rng(seed), np.arange(classes).repeat(count)
    signal = random.normal(size=(classes, 8))[labels] + 0.2 * random.normal(size=(len(labels), 8))
    np.savez(path, features=np.hstack([signal, 1.5 * random.normal(size=(len(labels), 16))]), labels=labels)
    return path


def weights(run):
    return Run(run).weights.read_bytes()


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def report_of(*arguments):
    result = command(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(*arguments):
    result = command(*arguments)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("Warning")]
    assert (result.exit_code != 0, result.stdout, len(lines)) == (True, "", 1), result.output
    return lines[0]
