"""Each choice of each setting trains, beside every setting that it depends on."""

import itertools

import pytest
import torch

from quotorch.training import defaults
from quotorch.training.data import read_samples
from quotorch.training.fitting import fit
from quotorch.training.machine import choose_machine
from quotorch.training.preparation import plan, prepare
from quotorch.training.settings import LOSSES, OPTIONS, Settings
from tests.data_sets import write_features


def crossed(*names, **given):
    choices = [LOSSES[given["method"]][:4] if name == "loss" else OPTIONS[name].kind for name in names]
    return [given | dict(zip(names, values, strict=True)) for values in itertools.product(*choices)]


CASES = [
    *crossed("head", "optimizer"),
    *crossed("metric", "optimizer", head="quotient"),
    *crossed("method", "head"),
    *crossed("mining", loss="triplet"),
    *crossed("loss", "consistency_form", method="batch", consistency=0.01),
    *crossed("terms", method="two-stream"),
    *crossed("positives", method="two-stream"),
    *crossed("loss", "network", method="episodic"),
]


def test_no_choice_is_left_out():
    with_choices = {name for name, option in OPTIONS.items() if isinstance(option.kind, tuple)}
    assert with_choices - set().union(*CASES) == {"augment"}  # of images, and tested with them


@pytest.mark.parametrize("given", CASES, ids=lambda given: "-".join(map(str, given.values())))
def test_it_trains(tmp_path, given):
    samples, machine = read_samples(write_features(tmp_path / "x.npz")), choose_machine("cpu", progress=False)
    settings = defaults.completed(Settings.of({**given, "dim": 8, "validation": 0}), images=False)
    task = prepare(*plan(settings, samples, machine), samples, machine)
    before = task.model.embed(samples.features)
    fit(task, torch.arange(len(samples)), epochs=1)
    after = task.model.embed(samples.features)
    assert after.isfinite().all()
    assert not torch.allclose(after, before)
