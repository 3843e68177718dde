"""The data sets, as features."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

import quotorch as qt
from quotorch._torch.machine import choose_machine
from quotorch.data import read_samples
from quotorch.demos.data import mnist
from quotorch.models.backbones import build_backbone
from quotorch.models.features import features_of


@dataclass(frozen=True)
class Problem:
    train: np.ndarray
    train_labels: np.ndarray
    test: np.ndarray
    test_labels: np.ndarray
    width: int
    unseen_classes: bool

    def scores(self, embed):
        """In %. The test samples search each other, and the training samples if those have their classes."""
        test = embed(self.test)
        found = qt.evaluation.retrieval(test, self.test_labels, ks=(1,))
        scores = {"recall": 100 * found.recall[1], "map_at_r": 100 * found.map_at_r}
        if not self.unseen_classes:
            known = {"gallery": embed(self.train), "gallery_labels": self.train_labels}
            scores["error"] = 100 * qt.evaluation.knn_error(test, self.test_labels, **known)
        return scores


def _banking(folder, part):
    samples = read_samples(folder / "banking77" / f"{part}.npz")
    return samples.features.numpy(), np.array(samples.labels)


def _birds(folder, part):
    backbone = build_backbone("resnet18.a1_in1k", pretrained=True, size=None)
    backbone.preprocessing = dataclasses.replace(backbone.preprocessing, mirror=True)
    images = read_samples(folder / "cub100" / part)
    return features_of(backbone, images.names, choose_machine("cpu")).numpy(), np.array(images.labels)


def _digits(folder, part):
    data = mnist(folder)
    return getattr(data, part).numpy(), getattr(data, f"{part}_labels").numpy()


# Each one's reader, the embeddings' width, and whether the test classes are new.
SETS = {
    "banking77": (_banking, 32, False),
    "cub100": (_birds, 64, True),
    "mnist": (_digits, 20, False),
}


@functools.lru_cache(1)
def problem(folder, name):
    read, width, unseen_classes = SETS[name]
    return Problem(*read(folder, "train"), *read(folder, "test"), width, unseen_classes)
