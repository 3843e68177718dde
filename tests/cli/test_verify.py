"""`quotorch verify`, and the report's table, JSON and plot."""

import importlib
import json
import math

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import quotorch as qt
from quotorch.cli import main
from quotorch.verify import check_gradient, check_model

command = importlib.import_module("quotorch.cli.verify")


def run(*arguments):
    return CliRunner().invoke(main, ["verify", *map(str, arguments)])


@pytest.mark.slow
def test_every_geometry_passes(device, tmp_path):
    plot = tmp_path / "new" / "slopes.png"
    result = run("--device", device, "--dtype", "float32", "--json", "--plot", plot)
    assert result.exit_code == 0, result.output
    output = json.loads(result.stdout)
    assert output["passed"] is True
    assert [report["passed"] for report in output["reports"]] == [True] * 15
    assert output["reports"][0]["checks"][0]["tolerance"] == 1e-4
    assert Image.open(plot).width > 1000


@pytest.mark.slow
def test_a_failure_sets_the_exit_status(monkeypatch):
    monkeypatch.setattr(command, "_METRICS", ())
    monkeypatch.setattr(command, "_RETRACTION_ORDERS", {"qr": 1})
    monkeypatch.setattr(qt.manifolds.Stiefel, "inner", lambda _, x, u, v=None: -(u * u).sum())
    table, data = run(), run("--json")
    assert table.exit_code == data.exit_code == 1
    assert table.stdout.splitlines()[-1].startswith("FAILED: Stiefel(retraction='qr')")
    output = json.loads(data.stdout, parse_constant=pytest.fail)  # the condition number is infinite
    assert output["passed"] is False


@pytest.mark.parametrize(
    "arguments",
    [("--device", "cuda:99"), ("--device", "gpu"), ("--device", "meta"), ("--plot", "slopes.txt")],
)
def test_mistakes_get_one_line(arguments):
    result = run(*arguments)
    assert result.exit_code == 1
    assert result.output.startswith("Error: ")
    assert arguments[1] in result.output
    assert result.output.count("\n") == 1


def test_a_report_prints_as_a_table():
    layer = qt.nn.StiefelLinear(4, 2)
    layer.weight.data *= 2
    lines = str(check_model(layer)).splitlines()
    assert lines[2].split() == ["check", "residual", "tolerance", "verdict", "note"]
    assert lines[4].split()[:4] == ["weight", "5.0e-01", "1.0e-04", "FAILED"]
    assert lines[-1] == "1 failed"


def test_plots_of_failures_and_of_nothing(tmp_path):
    x = torch.ones(3)
    for name, loss in {
        "wrong": lambda x: x @ x.detach(),
        "nan": lambda y: y.sum() if y.equal(x) else math.nan * y.sum(),
    }.items():
        report = check_gradient(x, loss)
        assert report.failures == ["x"]
        report.plot(tmp_path / f"{name}.svg")
        assert "x: failed" in (tmp_path / f"{name}.svg").read_text()
    with pytest.raises(ValueError, match="no slope to plot"):
        check_model(qt.nn.StiefelLinear(4, 2)).plot(tmp_path / "none.png")
