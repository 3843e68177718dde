"""`evaluate` against a gallery, checked by a plain loop."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.preprocessing import normalize

import quotorch as qt
from quotorch.models.backbones import build_backbone
from tests.data_sets import TINY_NET, command, refusal, report_of
from tests.image_runs import CLASSES
from tests.search.catalogue import draw

pytestmark = pytest.mark.usefixtures("_offline_in_a_scratch_folder")


def looped(vectors, labels, asked, known):
    """Each scorable query's average precision, its label and that of its first match."""
    scores = []
    for query in asked:
        others = sorted(
            (row for row in known if row != query), key=lambda row: -vectors[row] @ vectors[query]
        )
        hits = labels[others] == labels[query]
        if count := hits.sum():
            precision = sum(hits[: at + 1].mean() for at in range(count) if hits[at]) / count
            scores.append((precision, labels[query], labels[others[0]]))
    return [np.array(column) for column in zip(*scores, strict=True)]


def noisy(count, seed, classes):
    x, y = draw(count, seed, classes)
    return x + 2 * np.random.default_rng(seed + 1).normal(size=x.shape).astype(np.float32), y


def test_scores_gain_and_mistakes_against_a_gallery(catalogue):
    (x, y), (strangers, their_labels) = noisy(12, 3, range(6)), noisy(3, 4, [30])
    x, y = np.vstack([x, strangers]), np.concatenate([y, their_labels])
    asked, known = [*range(0, 72, 3), 72, 73, 74], [row for row in range(72) if row % 3]
    np.savez("q.npz", features=x[asked], labels=y[asked])
    np.savez("g.npz", features=x[known], labels=y[known])
    result = report_of("evaluate", catalogue.run, "q.npz", "--gallery", "g.npz")
    after, labels, first = looped(qt.load(catalogue.run).embed(x).numpy(), y, asked, known)
    before = looped(normalize(x), y, asked, known)[0]
    assert [result["map_at_r"], result["untrained"]["map_at_r"]] == pytest.approx(
        [after.mean(), before.mean()]
    )
    assert result["gain"]["map_at_r"] == pytest.approx(
        list(stats.ttest_rel(after, before).confidence_interval())
    )
    assert set(result["untrained"]) == {"recall", "map_at_r", "r_precision", "nmi", "f1"} < set(result)
    assert (result["scored_queries"], result["queries_without_class"]) == (24, 3)
    assert result["worst_classes"][0]["map_at_r"] == pytest.approx(
        min(after[labels == one].mean() for one in labels)
    )
    pairs = Counter(tuple(sorted(pair)) for pair in zip(labels, first, strict=True) if pair[0] != pair[1])
    assert {tuple(one["labels"]): one["queries"] for one in result["confusions"]} == pairs != {}
    shown = command("evaluate", catalogue.run, "q.npz", "--gallery", "g.npz", "--no-clustering")
    assert ("NMI" in shown.stdout, "3 are not scored" in shown.stdout, "'c30'" in shown.stderr) == (
        False,
        True,
        True,
    )


def test_a_table_of_open_metric_learning_holds_its_own_gallery(catalogue):
    x, y = noisy(10, 5, range(4))
    rows = np.arange(40)
    judged = rows % 10 > 1
    asked, known = rows[judged & (rows % 2 == 0)], rows[judged & (rows % 3 > 0)]
    roles = {
        f"is_{role}": np.where(judged, np.isin(rows, its), None)
        for role, its in [("query", asked), ("gallery", known)]
    }
    table = pd.DataFrame(x).assign(label=y, split=np.where(judged, "validation", "train"), **roles)
    table.to_csv("df.csv", index=False)
    expected, labels, first = looped(qt.load(catalogue.run).embed(x).numpy(), y, asked, known)
    for more in ([], ["--gallery", "df.csv"]):
        result = report_of("evaluate", catalogue.run, "df.csv", "--no-clustering", *more)
        assert (result["samples"], result["gallery"]) == (len(asked), len(known))
        assert [result["map_at_r"], result["recall"]["1"]] == pytest.approx(
            [expected.mean(), (labels == first).mean()]
        )


def test_data_that_is_its_own_gallery_scores_as_without_one(catalogue):
    data = noisy(5, 6, range(4))
    alone, both = (qt.search.evaluate(catalogue.run, data, gallery=one, ks=[1, 50]) for one in (None, data))
    assert [both[key] for key in ("recall", "map_at_r", "untrained")] == [
        alone[key] for key in ("recall", "map_at_r", "untrained")
    ]
    qt.search.Index(catalogue.run, data).save("index.npz")
    with pytest.warns(UserWarning, match="an index holds none"):
        result = qt.search.evaluate(catalogue.run, data, gallery="index.npz")
    assert (result["map_at_r"], result["untrained"], result["gain"]) == (alone["map_at_r"], None, None)


def test_one_class_is_refused(catalogue):
    np.savez("one.npz", features=catalogue.x[:9], labels=catalogue.y[:9])
    assert "only one class" in refusal("evaluate", catalogue.run, "one.npz")


def test_an_image_is_itself_by_any_path_and_the_report_keeps_text_as_text(run, images):
    files = sorted(images.glob("*/[0-3].png"))
    labels = [CLASSES[row % 3] for row in range(len(files))]  # wrong, so that there are mistakes to show
    pd.DataFrame({"id": range(len(files)), "path": files, "label": labels}).to_csv("q.csv", index=False)
    pd.DataFrame({"path": files, "label": labels}).to_csv("g.csv", index=False)
    both = report_of("evaluate", run, "q.csv", "--gallery", "g.csv", "--report", "page.html")
    assert both["map_at_r"] == report_of("evaluate", run, "q.csv")["map_at_r"]
    page = Path("page.html").read_text(encoding="utf-8")
    assert ("<img src=x" in page, "&lt;img src=x" in page, "data:image/jpeg" in page) == (False, True, True)
    assert "is no evaluation" in refusal("evaluate", run, "q.csv", "--report", run / "report.html")


def test_a_finetuned_run_is_compared_with_the_backbone_that_it_began_with(images):
    report_of("train", images, "--out", "tuned", *TINY_NET, "--epochs", 2, "--seed", 3)
    model, files = qt.load("tuned"), sorted(images.glob("*/*.png"))
    torch.manual_seed(3)
    first = build_backbone("convnet", pretrained=False, size=16).eval()
    with torch.no_grad():
        features = normalize(first(model._batch(files)))
    expected = qt.evaluation.retrieval(features, [file.parent.name for file in files]).map_at_r
    assert report_of("evaluate", "tuned", images)["untrained"]["map_at_r"] == pytest.approx(expected)


def test_no_gain_is_claimed_from_data_that_was_trained_on(catalogue):
    np.savez("most.npz", features=catalogue.x[:0:-1], labels=catalogue.y[:0:-1])
    result = report_of("evaluate", catalogue.run, "most.npz", "--no-clustering")
    assert (result["trained_on"], result["gain"]) == (479, {"map_at_r": None, "recall_at_1": None})
    shown = command("evaluate", catalogue.run, "most.npz", "--no-clustering", "--report", "page.html")
    assert "No gain can be told" in shown.stdout
    x, y = draw(10, 5)
    few = np.vstack([x, catalogue.x[:3]]), np.concatenate([y, catalogue.y[:3]])
    result = qt.search.evaluate(catalogue.run, few, clustering=False)
    assert (result["trained_on"], result["gain"]["map_at_r"][0] > 0) == (3, True)


def test_queries_that_are_rows_of_the_gallery_need_no_ids(catalogue):
    x, y = noisy(10, 6, range(4))
    result = qt.search.evaluate(catalogue.run, (x[::-1], y[::-1]), gallery=(x, y), clustering=False)
    assert result["map_at_r"] == pytest.approx(qt.search.evaluate(catalogue.run, (x, y))["map_at_r"])
