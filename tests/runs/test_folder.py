"""A run's folder: what is refused, and what survives an interruption."""

import contextlib
import json
import sys

import pytest

import quotorch as qt
from quotorch.runs import folder, storage
from quotorch.runs.folder import Run
from tests.data_sets import (
    QUICK,
    refusal,
    report_of,
    weights,
    write_features,
    write_images,
)


def test_nothing_is_overwritten(features, tmp_path):
    summary = report_of("train", features, "--out", "run", "--epochs", 1)
    before = weights("run")
    assert "finished run" in refusal("train", features, "--out", "run")
    assert "is no run" in refusal("train", features, "--out", tmp_path)
    assert "begun with --epochs 1, not --epochs 2" in refusal(
        "train", features, "--out", "run", "--resume", "--epochs", 2
    )
    assert "other data" in refusal("train", write_features("other.npz", seed=1), "--out", "run", "--resume")
    assert report_of("train", features, "--out", "run", "--resume") == summary
    assert weights("run") == before
    with Run("busy").locked():
        assert "another process" in refusal("train", features, "--out", "busy")


def test_a_newer_or_damaged_run_is_refused(features):
    qt.train(features, "run", **QUICK | {"epochs": 1})
    run = Run("run")
    run.weights.write_bytes(weights("run")[:-9])
    assert "model.safetensors is damaged" in refusal("evaluate", "run", features)
    run.description.write_text(json.dumps({"format_version": 99}))
    assert "newer quotorch" in refusal("evaluate", "run", features)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd"},
        {"method": "two-stream", "head": "quotient"},
        {"method": "episodic", "network": "relation"},
        {"consistency": 0.1, "optimizer": "rmsprop"},
        {"backbone": "convnet", "image_size": 16, "method": "episodic", "augment": "drawing"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_run_stopped_at_each_write_ends_as_an_unbroken_one(features, tmp_path, monkeypatch, settings):
    data = write_images(tmp_path / "images") if "backbone" in settings else features
    settings = QUICK | {"epochs": 4} | settings
    expected = qt.train(data, "unbroken", **settings)
    write, written = storage.write_bytes, set()

    def write_and_die(path, content):
        write(path, content)
        if (path, content) not in written:
            written.add((path, content))
            raise KeyboardInterrupt

    for module in (storage, folder):
        monkeypatch.setattr(module, "write_bytes", write_and_die)
    with pytest.raises(KeyboardInterrupt):
        qt.train(data, "broken", **settings)
    summary = None
    while summary is None:
        with contextlib.suppress(KeyboardInterrupt):
            summary = qt.train(data, "broken", resume=True, progress=False)
    assert (
        len(written) >= 9
    )  # the plan, the description, four checkpoints, the weights, the report and the scores
    assert summary == expected
    assert weights("broken") == weights("unbroken")


def test_the_plan_is_written_once_and_what_was_chosen_stands_beside_it(features, monkeypatch):
    write, names = storage.write_bytes, []
    monkeypatch.setattr(
        storage, "write_bytes", lambda path, content: (names.append(path.name), write(path, content))
    )
    qt.train(features, "run", **QUICK | {"method": "two-stream", "epochs": 1})
    assert (names.count("plan.json"), names.count("run.json")) == (1, 1)
    planned, chosen = (
        json.loads(path.read_text())["settings"] for path in (Run("run").plan, Run("run").description)
    )
    assert 0 < chosen["boundary"] < 2
    assert planned == chosen | {"boundary": "auto"}


def test_a_run_that_has_no_plan_file_resumes(features, monkeypatch):
    """The first release wrote none."""
    settings = QUICK | {"method": "two-stream", "epochs": 3}
    expected = qt.train(features, "unbroken", **settings)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "finish", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            qt.train(features, "old", **settings)
    Run("old").plan.unlink()
    assert qt.train(features, "old", resume=True, progress=False) == expected
    assert weights("old") == weights("unbroken")


@pytest.mark.parametrize(
    ("name", "change", "place"),
    [
        ("run.json", {"architecture": {"dim": 8}}, "architecture.backbone"),
        ("run.json", {"settings": []}, "settings"),
        ("run.json", {"format_version": 0}, "format_version"),
        ("scores.json", {"scores": {}}, "scores"),
        ("scores.json", {"held_out": "some"}, "held_out"),
    ],
)
def test_a_stored_file_of_the_wrong_form_is_named(features, tmp_path, name, change, place):
    qt.train(features, "run", **QUICK | {"epochs": 1})
    path = tmp_path / "run" / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert f"{name} is damaged, or not quotorch's ({place}:" in refusal(
        "train", features, "--out", "run", "--resume"
    )
