"""`audit` finds what was planted."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import quotorch as qt
from tests.data_sets import refusal, report_of
from tests.image_runs import CLASSES
from tests.search.catalogue import draw

pytestmark = pytest.mark.usefixtures("_offline_in_a_scratch_folder")


def found(result, kind):
    return [one for one in result["findings"] if one["kind"] == kind]


def test_planted_labels_are_found_and_clean_data_is_left_in_peace(catalogue):
    assert qt.search.audit(catalogue.run, catalogue.file)["findings"] == []
    labels, planted = catalogue.y.copy(), np.arange(0, 480, 20)
    labels[planted] = catalogue.y[(planted + 130) % 480]
    result = qt.search.audit(catalogue.run, (catalogue.x, labels))
    suggested = {int(one["id"]): one["suggested_label"] for one in result["findings"]}
    assert suggested.items() <= {row: catalogue.y[row] for row in planted}.items()
    assert len(suggested) >= 20


def test_a_habit_of_confusing_two_classes_is_found(catalogue):
    labels = catalogue.y.copy()
    labels[:8] = "c1"
    rows = {int(one["id"]) for one in qt.search.audit(catalogue.run, (catalogue.x, labels))["findings"]}
    assert rows <= set(range(8))
    assert len(rows) >= 5


def test_duplicates_are_listed_if_they_disagree_or_leak(catalogue):
    test, labels = draw(3, 2)
    test[0], test[4] = catalogue.x[1] + 0.01, catalogue.x[400]  # of the same class, and of another
    x, y = np.vstack([catalogue.x, catalogue.x[:3]]), np.concatenate([catalogue.y, catalogue.y[:3]])
    result = qt.search.audit(catalogue.run, (x, y), test=(test, labels, [f"t{row}" for row in range(36)]))
    pairs = {
        kind: [(one["id"], one["others"][0]["id"]) for one in found(result, f"{kind}_duplicate")]
        for kind in ("conflicting", "leaked")
    }
    assert pairs == {"conflicting": [("400", "t4")], "leaked": [("t4", "400"), ("t0", "1")]}


def test_the_parts_of_a_folder_and_the_files_that_are_written(run, images, tmp_path):
    shutil.copytree(images, "data/train")
    Path("data/test/=cmd()").mkdir(parents=True)
    shutil.copy(images / CLASSES[0] / "0.png", "data/test/=cmd()/copy.png")
    result = report_of("audit", run, "data")
    (leak,) = found(result, "leaked_duplicate")
    assert (leak["id"], leak["others"][0]["id"]) == ("test/=cmd()/copy.png", f"train/{CLASSES[0]}/0.png")
    with open("audit.csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file))[-1]["label"] == "'=cmd()"
    page = Path("audit.html").read_text(encoding="utf-8")
    assert ("<img src=x" in page, "&lt;img src=x" in page, "data:image/jpeg" in page) == (False, True, True)
    report_of("audit", run, "data")  # its own files may be replaced, and the user's may not
    (tmp_path / "mine.csv").write_text("path,label\n")
    assert "is no audit" in refusal("audit", run, "data", "--out", "mine.csv")


@pytest.mark.parametrize("rows", [[0], [0, 1, 2, 3], [0, 40], [0, 0, 0, 40, 40, 40], [0, 1, 2, 40]])
def test_tiny_data_is_no_error(catalogue, rows):
    result = qt.search.audit(catalogue.run, (catalogue.x[rows], catalogue.y[rows]))
    assert (result["samples"], result["findings"]) == (len(rows), [])


def test_a_test_part_that_leaks_whole_is_found(catalogue):
    test = catalogue.x + 0.02 * np.random.default_rng(3).normal(size=catalogue.x.shape)
    result = qt.search.audit(catalogue.run, catalogue.file, test=(test, catalogue.y))
    assert len(found(result, "leaked_duplicate")) == 480


def test_one_image_under_two_labels_is_a_finding(run, images):
    Path("t.csv").write_text(
        f"path,label\n{images}/dog/0.png,a\n{images}/dog/0.png,b\n{images}/dog/1.png,b\n"
    )
    Path("notes.html").write_text("mine")
    assert len(found(report_of("audit", run, "t.csv"), "conflicting_duplicate")) == 1
    assert "notes.html exists" in refusal("audit", run, "t.csv", "--out", "notes.csv")
