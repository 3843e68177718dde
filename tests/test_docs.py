"""Every Python block of the README and the docs runs. The blocks of a page share their names."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert "qt" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_row_of_the_compatibility_tables_names_a_test():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    page = (ROOT / "docs/compatibility.md").read_text(encoding="utf-8")
    named = re.findall(r"^\| (?!what ).*\| `?(\w*)`? \|$", page, flags=re.M)
    assert len(named) == page.count("\n| ") - page.count("\n| what ")
    assert [name for name in named if f"def {name}(" not in source] == []


@pytest.mark.slow
def test_a_method_is_added_as_contributing_says(features, tmp_path):
    methods = shutil.copytree(ROOT / "quotorch", tmp_path / "quotorch") / "training/methods"
    (methods / "pairs.py").write_text(blocks(ROOT / "CONTRIBUTING.md")[0], encoding="utf-8")
    with (methods / "__init__.py").open("a", encoding="utf-8") as listing:
        listing.write("from quotorch.training.methods.pairs import Pairs\nMETHODS.append(Pairs)\n")

    def output(*words):
        line = [sys.executable, "-m", "quotorch", "train", *words]
        return subprocess.check_output(line, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})

    assert "for pairs, 0.3]" in " ".join(output("--help").split())
    options = ["--method", "pairs", "--pairs", "16", "--dim", "8", "--lr", "0.02", "--epochs", "20"]
    assert json.loads(output(features, "--out", "run", "--json", *options))["helped"]
