from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from benchmarks import gpu_report

pytestmark = pytest.mark.usefixtures("_offline_in_a_scratch_folder")


def test_without_a_gpu_it_says_so_and_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(gpu_report.main)
    assert result.exit_code == 1
    assert "no CUDA GPU" in result.output
    assert not list(tmp_path.iterdir())


def test_it_goes_on_past_a_failure_and_a_part_that_hangs(monkeypatch, tmp_path):
    assert sum(limit for _, limit, _ in gpu_report.parts("")) < 470
    card = SimpleNamespace(name="A card", total_memory=2**33)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    scripts = [("one", 9, "1 / 0"), ("two", 0.2, "import time; time.sleep(60)"), ("three", 9, "print(42)")]
    monkeypatch.setattr(gpu_report, "parts", lambda _: [(*one[:2], ["-c", one[2]]) for one in scripts])
    assert CliRunner().invoke(gpu_report.main).exit_code == 1
    report = (tmp_path / "gpu-report.md").read_text(encoding="utf-8")
    for words in (
        "A card, 8 GiB",
        "one | FAILED",
        "ZeroDivision",
        "two | STOPPED",
        "three | passed",
        "\n42\n",
    ):
        assert words in report
