"""Each choice of each setting trains, beside every setting that it depends on."""

import itertools

import pytest
import torch

from quotorch._torch.machine import choose_machine
from quotorch.data import read_samples
from quotorch.training.fitting import fit
from quotorch.training.methods import METHODS
from quotorch.training.plan import make_plan
from quotorch.training.settings import OPTIONS, Settings, kind_of, named
from quotorch.training.task import prepare
from tests.data_sets import write_features

LOSSES = {method.name: named(method.losses) for method in METHODS}


def crossed(*names, **given):
    choices = [LOSSES[given["method"]] if name == "loss" else kind_of(name) for name in names]
    return [given | dict(zip(names, values, strict=True)) for values in itertools.product(*choices)]


CASES = [
    *crossed("head", "optimizer"),
    *crossed("metric", "optimizer", head="quotient"),
    *(one for one in crossed("method", "head") if one["method"] != "learner"),
    *crossed("mining", loss="triplet"),
    *crossed("loss", "consistency_form", method="batch", consistency=0.01),
    *crossed("terms", method="two-stream"),
    *crossed("positives", method="two-stream"),
    *crossed("loss", "network", method="episodic"),
]


def test_no_choice_is_left_out():
    with_choices = {name for name in OPTIONS if isinstance(kind_of(name), list)}
    assert with_choices - set().union(*CASES) == {"augment"}  # of images, and tested with them


@pytest.mark.parametrize("given", CASES, ids=lambda given: "-".join(map(str, given.values())))
def test_it_trains(tmp_path, given):
    samples, machine = read_samples(write_features(tmp_path / "x.npz")), choose_machine("cpu", progress=False)
    task = prepare(make_plan(samples, Settings.of({**given, "dim": 8, "validation": 0})), machine)
    before = task.model.embed(samples.features)
    fit(task, torch.arange(len(samples)), epochs=1)
    after = task.model.embed(samples.features)
    assert after.isfinite().all()
    assert not torch.allclose(after, before)
