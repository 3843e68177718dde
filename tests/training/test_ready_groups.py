import json

import numpy as np
import pytest
import torch

import quotorch as qt
from quotorch.data import Samples
from quotorch.data.groups import in_groups
from quotorch.samplers._ready_groups import ReadyGroupsSampler
from quotorch.training.plan import _held_out
from quotorch.training.settings import Settings
from tests.data_sets import picture, refusal, report_of


def uneven_cells():
    sizes = np.random.default_rng(0).integers(1, 7, (4, 6))
    cells = [(f"g{g}", f"c{c}") for (g, c), size in np.ndenumerate(sizes) for _ in range(size)]
    return [label for _, label in cells], [group for group, _ in cells]


def test_each_part_of_a_batch_is_from_one_group_and_all_have_the_same_labels():
    labels, groups = map(np.array, uneven_cells())
    sampler = ReadyGroupsSampler(labels, groups, groups=3, classes_per_batch=4, samples_per_class=3, seed=0)
    batches = [batch for _ in range(40) for batch in sampler]
    for batch in batches:
        parts = np.reshape(batch, (3, -1))
        assert len(set(batch)) == len(batch)
        assert (labels[parts] == labels[parts[0]]).all()
        assert (groups[parts] == groups[parts[:, :1]]).all()
        assert (len(set(groups[batch])), len(set(labels[batch]))) == (3, 4)
    assert set(np.concatenate(batches)) == set(range(len(labels)))


@pytest.mark.parametrize("seed", range(5))
def test_holding_out_leaves_every_class_in_every_group(seed):
    labels, groups = uneven_cells()
    samples, settings = (
        Samples(labels, labels, groups=groups),
        Settings.of({"method": "batch", "validation": 0.5, "seed": seed}),
    )
    holdout = _held_out(settings.for_method(), samples, samples.codes(), torch.arange(len(labels)))
    assert len(holdout.validation) >= 12
    assert len({(groups[row], labels[row]) for row in holdout.training}) == 24


def test_folders_around_the_groups_are_passed_over():
    labels = ["all/x/shop/a/1", "all/x/shop/b", "all/x/street/a/1", "all/x/street/b"]
    samples = in_groups(Samples(labels, labels))
    assert (samples.labels, samples.groups) == (["a/1", "b"] * 2, ["shop", "shop", "street", "street"])


def test_training_on_the_groups_of_an_npz(features, tmp_path):
    pool = features
    np.savez(tmp_path / "groups.npz", **np.load(pool), groups=np.arange(300) % 2)
    options = ["--out", tmp_path / "run", "--grouped", "--dim", 8, "--lr", 0.02, "--epochs", 30]
    assert "array `groups`" in refusal("train", pool, *options)
    assert "the data has 2" in refusal("train", tmp_path / "groups.npz", *options, "--groups", 3)
    assert report_of("train", tmp_path / "groups.npz", *options)["helped"]
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert (settings["consistency"], settings["samples_per_class"]) == (0.01, 5)


def test_a_grouped_run_reads_the_classes_of_grouped_folders(tmp_path):
    for row in range(32):
        (folder := tmp_path / f"shops/g{row % 2}/c{row // 8}").mkdir(parents=True, exist_ok=True)
        picture(row, 0).save(folder / f"{row}.png")
    place, run = {"workers": 0, "progress": False}, tmp_path / "run"
    net = {"backbone": "convnet", "image_size": 16, "dim": 8, "epochs": 1, "validation": 0}
    qt.train(tmp_path / "shops", run, grouped=True, **net, **place)
    with pytest.warns(UserWarning, match="32 of the 32 samples"):
        scores = qt.search.evaluate(run, tmp_path / "shops", clustering=False, **place)
    assert scores["classes"] == 4
    for data in ("shops", "shops/g0"):
        (found,) = qt.search.Index(run, tmp_path / data, **place).search([tmp_path / "shops/g0/c0/0.png"])
        assert found["matches"][0]["label"] == "c0"
