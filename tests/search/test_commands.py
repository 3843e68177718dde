"""`evaluate`, `embed` and `search` with a run on images."""

import re
import shutil

import numpy as np
from PIL import Image

import quotorch as qt
from tests.data_sets import command, picture, refusal, report_of, write_features
from tests.helpers import close
from tests.image_runs import CLASSES


def test_evaluate_embed_and_load_agree(run, images, tmp_path):
    report_of("embed", run, images, "--out", tmp_path / "e.npz")
    saved = np.load(tmp_path / "e.npz")
    close(qt.load(run).embed(list(saved["paths"])), saved["embeddings"], 1e-3)
    expected = qt.evaluation.retrieval(saved["embeddings"], saved["labels"])
    scores = report_of("evaluate", run, images)
    assert (scores["recall"]["1"], scores["map_at_r"]) == (expected.recall[1], expected.map_at_r)
    assert scores["nmi"] == qt.evaluation.clustering(saved["embeddings"], saved["labels"]).nmi
    assert "trained on" in command("evaluate", run, images).stderr
    episodes = qt.evaluation.few_shot(saved["embeddings"], saved["labels"], ways=3, shots=2, episodes=2000)
    scores = report_of("evaluate", run, images, "--ways", 3, "--shots", 2)
    assert (scores["accuracy"], scores["half_width"]) == (episodes.accuracy, episodes.half_width)
    assert "4 classes" in refusal("evaluate", run, images, "--ways", 5)


def test_search_caches_its_gallery_and_notices_a_changed_image(run, images, tmp_path, seen):
    gallery, query = shutil.copytree(images, tmp_path / "gallery"), tmp_path / "query.png"
    picture(1, 3).save(query)
    best = report_of("search", run, gallery, query, "--picture", tmp_path / "found.png")["results"][0][
        "matches"
    ]
    assert (best[0]["path"], len(best)) == (str(gallery / CLASSES[1] / "3.png"), 5)
    assert Image.open(tmp_path / "found.png").width > 900

    seen.clear()
    (gallery / CLASSES[1] / "3.png").unlink()
    shutil.copy(query, gallery / "dog/0.png")
    assert re.search(r"1 +0\.00\d +dog ", command("search", run, gallery, query).stdout)
    assert sum(seen) == 4  # the changed image and the query, each with its mirror image
    assert "no picture that quotorch wrote" in refusal("search", run, gallery, query, "--picture", query)
    assert "not an .npz" in refusal("search", run, write_features(tmp_path / "x.npz"), query)
