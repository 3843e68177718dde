"""The client's handling of a run's folder, with no server."""

import shutil
from pathlib import Path

import pytest

import quotorch as qt
from quotorch._util.errors import UserError
from quotorch.service import client
from quotorch.training.settings import Settings
from tests.data_sets import QUICK, refusal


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


@pytest.mark.parametrize(
    "url", ["http://trainer.invalid", "HTTP://localhost.invalid", "http://127.0.0.1@a.invalid"]
)
def test_the_token_is_not_sent_in_clear_to_another_machine(features, monkeypatch, url):
    def ask(*_, **__):
        raise UserError("the server was asked")

    monkeypatch.setenv("QUOTORCH_TOKEN", "a-token-that-is-never-sent")
    monkeypatch.setattr(client.Server, "ask", ask)
    line = ["train", features, "--out", "run", "--server", url]
    assert "--allow-http" in refusal(*line)
    assert "the server was asked" in refusal(*line, "--allow-http")
