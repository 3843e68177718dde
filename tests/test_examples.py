import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/[a-z]*.py")), ids=lambda path: path.stem)
def test_an_example_passes_its_own_check_and_is_in_the_gallery(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    gallery = (ROOT / "docs/gallery.md").read_text(encoding="utf-8")
    assert all(name in gallery for name in (script.name, *(path.name for path in tmp_path.iterdir())))
    assert len(script.read_text(encoding="utf-8").splitlines()) < 40
