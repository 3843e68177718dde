"""A run on features, with a catalogue that it was trained on and a source of new samples."""

from types import SimpleNamespace

import numpy as np
import pytest

import quotorch as qt
from quotorch.runs import report

CLASSES, WIDTH = 12, 96


def draw(count, seed, classes=range(CLASSES)):
    """Wide features and few samples, so that a model flatters what it was trained on."""
    centres, labels = np.random.default_rng(0).normal(size=(40, WIDTH)), np.array(classes).repeat(count)
    noise = np.random.default_rng(seed).normal(size=(len(labels), WIDTH))
    return (centres[labels] + 1.9 * noise).astype(np.float32), np.array([f"c{label}" for label in labels])


def train(data, folder, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "_tsne", lambda *_: (None, {}))
        patch.setattr(report, "_trials", lambda *_: None)
        patch.setattr(report, "_curves", lambda *_: None)
        qt.train(data, folder, progress=False, **{"dim": 16, "epochs": 8, "lr": 0.02} | settings)
    return folder


@pytest.fixture(scope="session")
def catalogue(tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("catalogue"), draw(40, 1)
    ids = [f"sku-{row}" for row in range(len(x))]
    np.savez(folder / "catalogue.npz", features=x, labels=y, ids=ids)
    run = train((x, y), folder / "run", validation=0.4, epochs=None, lr=None)
    return SimpleNamespace(run=run, file=folder / "catalogue.npz", x=x, y=y, ids=ids)
