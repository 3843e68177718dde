"""The commands' help and their output."""

import re

import click
import numpy as np
import pytest
from click.testing import CliRunner

import quotorch as qt
from quotorch.cli import main
from quotorch.service.form import body_schema
from quotorch.service.limits import Limits
from quotorch.training.settings import Settings
from tests.data_sets import command


@pytest.mark.parametrize("name", main.commands)
def test_every_option_is_explained_and_every_command_can_be_quiet(name):
    options = [one for one in main.commands[name].params if isinstance(one, click.Option)]
    assert [one.name for one in options if len((one.help or "").partition("  [")[0].split()) < 4] == []
    assert "quiet" in [one.name for one in options]


def test_the_flags_the_keywords_and_the_form_are_the_settings():
    names = set(Settings.model_fields)
    own = {"data", "out", "resume", "device", "precision", "workers", "server", "as_json", "quiet", "labels"}
    assert {one.name for one in main.commands["train"].params} == names | own | {"allow_http"}
    assert names <= set(re.findall(r"^ +(\w+): ", qt.train.__doc__, flags=re.M))
    form = body_schema(Limits())["requestBody"]["content"]["multipart/form-data"]["schema"]
    fields = form["properties"]["settings"]["properties"]
    assert set(fields) == names
    assert (fields["dim"]["type"], fields["dim"]["minimum"]) == ("integer", 2)
    assert "custom" not in fields["loss"]["enum"]


def test_the_help_of_train_begins_with_the_common_options():
    topics = re.split(r"\n\n(?=\S)", command("train", "--help").stdout)[1:]
    assert topics[0].startswith("Common options:")
    assert re.findall(r"^  (--\S+)", topics[0], flags=re.M)[:4] == [
        "--out",
        "--resume",
        "--dim",
        "--backbone",
    ]
    assert [topic.splitlines()[0] for topic in topics if "  --ways" in topic] == [
        "Options of --method episodic:"
    ]


def test_quiet_drops_the_progress_and_keeps_the_result(features):
    loud, quiet = (
        command("train", features, "--out", *more, "--epochs", 1) for more in (["a"], ["b", "--quiet"])
    )
    assert ("training" in loud.stderr, quiet.stderr) == (True, "")
    assert quiet.stdout.splitlines()[:-1] == loud.stdout.splitlines()[:-1] != []


def test_help_and_results_print_on_a_windows_console(features):
    console = CliRunner(charset="cp1252")
    for name in main.commands:
        command(name, "--help").stdout.encode("cp1252")  # with nothing escaped
    np.savez("bees.npz", features=np.load(features)["features"][:2], labels=["蜂", "é"])
    qt.train(features, "run", epochs=1, progress=False)
    result = console.invoke(main, ["search", "run", "bees.npz", "bees.npz"], catch_exceptions=False)
    assert ("\\u8702" in result.stdout, "é" in result.stdout) == (True, True)
