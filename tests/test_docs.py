"""Every Python block of the README and the docs runs. The blocks of a page share their names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.M | re.S)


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
