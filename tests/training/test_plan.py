"""Settings are checked once, and with the data they give a plan that nothing changes."""

import dataclasses

import numpy as np
import pydantic
import pytest
import torch

from quotorch.data import Samples, read_samples
from quotorch.training.plan import make_plan
from quotorch.training.settings import OPTIONS, Settings
from tests.data_sets import write_images

EVERY_PLAN = {
    "exact_labels": False,
    "head": "stiefel",
    "optimizer": "adam",
    "weight_decay": 0,
    "validation": 0.2,
    "seed": 0,
}
ON_FEATURES = EVERY_PLAN | {"keep_extremes": False, "dim": 24, "lr": 0.001, "refit": True}


@pytest.mark.parametrize(
    "expected",
    [
        {
            "method": "batch",
            "loss": "nca",
            "temperature": 0.2,
            "classes_per_batch": 16,
            "samples_per_class": 8,
        },
        {"method": "two-stream", "loss": "spanning-tree", "margin": 0.2, "classes_per_batch": 12}
        | {"samples_per_class": 5, "boundary": "auto", "terms": "both", "positives": "tree"},
        {"method": "episodic", "loss": "wlmnc", "margin": 0.64 / 24, "network": "prototypical"}
        | {"ways": 20, "shots": 1, "queries": 5},
    ],
    ids=lambda expected: expected["method"],
)
def test_a_plan_has_every_default_that_has_an_effect_and_no_other(features, expected):
    plan = make_plan(read_samples(features), Settings.of({"method": expected["method"]}))
    assert plan.settings.as_dict() == ON_FEATURES | expected | {"epochs": 100}
    again = make_plan(read_samples(features), Settings.stored(plan.settings.as_dict()))
    assert again.settings.as_dict() == plan.settings.as_dict()


def test_a_plan_for_images_needs_no_features_and_is_frozen(tmp_path):
    samples = read_samples(write_images(tmp_path))
    for path in tmp_path.glob("*/*"):
        path.unlink()
    plan = make_plan(samples, Settings.of({"backbone": "convnet", "finetune": False}))
    assert (plan.settings.mirror, plan.settings.image_size, plan.architecture.features) == ("auto", 48, 576)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.holdout = None
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        plan.settings.mirror = True


def test_numpys_numbers_are_stored_as_pythons():
    given = Settings.of({"dim": np.int64(8), "lr": np.float32(0.5), "margin": 1, "seed": None}).as_dict()
    assert {name: (type(value), value) for name, value in given.items()} == {
        "dim": (int, 8),
        "lr": (float, 0.5),
        "margin": (float, 1),
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dim": 8.0}, "--dim is 8.0: give a whole number of at least 2"),
        ({"epochs": True}, "--epochs is True: give a whole number of at least 1"),
        ({"seed": 2**63}, "--seed is 9223372036854775808: give a whole number"),
        ({"lr": float("inf")}, "--lr is inf: give a number above 0"),
        ({"weight_decay": 10**400}, "give a number of at least 0"),
        ({"refit": 1}, "--refit is 1: give true or false"),
        ({"backbone": 5}, "--backbone is 5: give a name"),
        ({"head": ["plain"]}, "give one of stiefel, quotient, plain"),
        ({"boundary": "auto"}, "give a number above 0"),
    ],
)
def test_a_bad_value_is_refused_with_what_is_wanted(given, message):
    with pytest.raises(ValueError, match=message):
        Settings.of(given)


def test_every_option_says_its_default():
    assert [
        name for name, option in OPTIONS.items() if option.default_in_words().startswith(("None", "<"))
    ] == []


@pytest.mark.parametrize(
    ("unseen", "held"), [(True, [0, 1, 2, 3, 4, 5, 6, 7]), (False, [0, 1, 4, 6, 10, 11, 12, 15])]
)
def test_an_older_run_resumes_with_the_rows_that_it_held_out(unseen, held):
    samples = Samples(
        list(map(str, range(16))), list("aaaabbbbccccdddd"), torch.randn(16, 4), split_version=1
    )
    settings = Settings.of({"method": "batch", "dim": 2, "unseen_classes": unseen})
    assert make_plan(samples, settings).holdout.validation.tolist() == held
