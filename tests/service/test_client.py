"""The client's handling of a run's folder, with no server."""

import shutil
from pathlib import Path

import quotorch as qt
from quotorch.service import client
from quotorch.training.settings import Settings
from tests.data_sets import QUICK


def test_a_run_that_another_client_finishes_before_the_lock_is_left_alone(features, monkeypatch):
    scores, claimed = qt.train(features, "other", **QUICK | {"epochs": 1}), client._claimed
    Path("run").mkdir()
    Path("run/.job.json").touch()

    def overtaken(run):
        shutil.copytree("other", "run", dirs_exist_ok=True)
        run.ticket.unlink()
        return claimed(run)

    monkeypatch.setenv("QUOTORCH_TOKEN", "a-token-that-is-never-sent")
    monkeypatch.setattr(client, "_claimed", overtaken)
    monkeypatch.setattr(client, "Server", None)  # so nothing can be asked
    options = {"labels": None, "resume": True, "progress": False}
    assert (
        client.train_remotely("http://127.0.0.1", features, Path("run"), Settings.of({}), **options) == scores
    )
