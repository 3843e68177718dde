"""`classify`: the share that it accepts, on galleries that the model has and hasn't seen."""

import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression

import quotorch as qt
from quotorch.runs.calibration import Probes
from quotorch.search.classifying import _fitted_odds
from tests.data_sets import refusal, report_of
from tests.image_runs import CLASSES
from tests.search.catalogue import draw, train

pytestmark = pytest.mark.usefixtures("_offline_in_a_scratch_folder")
NEW = draw(100, 7)


def accepted(index, queries, **options):
    return np.mean([one["label"] is not None for one in index.classify(queries, **options)])


@pytest.mark.parametrize("gallery", ["trained on", "a part of that", "new"])
def test_about_the_asked_share_of_known_queries_is_accepted(catalogue, gallery):
    data = {
        "trained on": catalogue.file,
        "a part of that": (catalogue.x[::3], catalogue.y[::3]),
        "new": draw(30, 5),
    }
    index = qt.search.Index(catalogue.run, data[gallery])
    assert accepted(index, NEW[0], accept=0.95) == pytest.approx(0.95, abs=0.04)
    assert accepted(index, NEW[0], accept=0.7) == pytest.approx(0.7, abs=0.1)
    assert accepted(index, draw(20, 8, range(20, 40))[0]) < 0.4


def test_it_allows_for_a_model_that_flatters_its_gallery():
    x, y = draw(25, 1)
    x, new = (np.hstack([one, 3 * torch.randn(len(one), 200)]) for one in (x, NEW[0]))  # room to overfit
    run = train((x, y), "run", epochs=20, validation=0.4, head="plain")
    gallery, asked = (qt.load(run).embed(one) for one in (x, new))
    own = np.sort(cdist(gallery, gallery))[:, 1]
    assert np.mean(cdist(asked, gallery).min(1) <= np.quantile(own, 0.7)) < 0.2
    # The refitted model has seen more than the one that was measured, so it errs towards accepting.
    assert 0.65 < accepted(qt.search.Index(run, (x, y)), new, accept=0.7) < 0.92


def test_the_learner_calibrates_on_samples_even_if_it_is_judged_on_classes():
    x, y = draw(25, 1)
    run = train((x, y), "run", unseen_classes=True, epochs=None, lr=None)
    assert accepted(qt.search.Index(run, (x, y)), NEW[0], accept=0.8) == pytest.approx(0.8, abs=0.12)


def test_a_run_that_stored_nothing_needs_calibration_data(catalogue):
    run = shutil.copytree(catalogue.run, "old", ignore=shutil.ignore_patterns("calibration.*"))
    (x, y), model = draw(10, 9), qt.load(run)
    np.savez("held.npz", features=x, labels=y)
    np.savez("new.npz", features=NEW[0])
    assert "--calibration" in refusal("classify", run, catalogue.file, "new.npz")
    assert "is in the gallery" in refusal(
        "classify", run, catalogue.file, "new.npz", "--calibration", catalogue.file
    )
    results = report_of("classify", run, catalogue.file, "new.npz", "--calibration", "held.npz")["results"]
    held, asked = (cdist(model.embed(one), model.embed(catalogue.x)) for one in (x, NEW[0]))
    threshold = np.sort(held.min(1))[114]  # the 115th of 120, as 115 = ⌈121 · 0.95⌉
    expected = np.where(asked.min(1) <= threshold, catalogue.y[asked.argmin(1)], None)
    assert [one["label"] for one in results] == expected.tolist()
    assert accepted(qt.search.Index(run, catalogue.file), NEW[0], accept=1) == 1


def test_a_gallery_that_is_too_small_or_unlabelled_is_named(catalogue):
    np.savez("few.npz", features=catalogue.x[::40], labels=catalogue.y[::40])
    np.savez("bare.npz", features=catalogue.x)
    assert "too small to calibrate" in refusal("classify", catalogue.run, "few.npz", "few.npz")
    assert "needs a label" in refusal("classify", catalogue.run, "bare.npz", "few.npz")
    with pytest.raises(ValueError, match="accept is 95"):
        qt.search.Index(catalogue.run, "few.npz").classify(catalogue.x, accept=95)


def test_answers_come_in_the_order_of_a_table_of_images(run, images, tmp_path):
    order = [3, 0, 2, 0, 1]
    paths = [str(images / CLASSES[kind] / "0.png") for kind in order]
    (tmp_path / "asked.csv").write_text("\n".join(["path", *paths]), encoding="utf-8")
    results = report_of("classify", run, images, "asked.csv", "--accept", 1)["results"]
    assert [one["label"] for one in results] == [CLASSES[kind] for kind in order]
    assert [one["query"] for one in qt.search.Index(run, images).search(paths)] == paths


def test_the_confidence_is_a_logistic_regression_on_the_margin():
    margins = torch.rand(20_000).double() / 2
    right = torch.rand(20_000) < (9 * margins - 1).sigmoid()
    oracle = LogisticRegression(C=1e9, tol=1e-8).fit(margins[:, None], right)
    odds = _fitted_odds(Probes(margins, margins, right))
    np.testing.assert_allclose(odds, [oracle.coef_[0, 0], oracle.intercept_[0]], atol=0.01)


def test_variants_of_the_items_do_not_shrink_the_threshold(catalogue):
    x, y = draw(10, 5)
    variants = np.vstack([x + 0.2 * torch.randn(x.shape).numpy() for _ in range(3)])
    assert accepted(qt.search.Index(catalogue.run, (variants, np.tile(y, 3))), NEW[0]) > 0.88


def test_it_asks_for_calibration_data_where_the_gallery_cannot_serve(catalogue):
    rows = [*range(80), *range(80, 480, 40)]
    index = qt.search.Index(catalogue.run, (catalogue.x[rows], catalogue.y[rows]))
    with pytest.raises(ValueError, match=r"10 classes have one item.*--calibration"):
        index.classify(NEW[0])
    assert accepted(index, NEW[0], calibration=draw(30, 5)) == pytest.approx(0.95, abs=0.03)
    run = train((catalogue.x, catalogue.y), "run", unseen_classes=True, epochs=1)
    assert "held out whole classes" in refusal("classify", run, catalogue.file, catalogue.file)
