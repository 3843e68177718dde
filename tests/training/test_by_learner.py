"""`train` at its defaults, on data as people have it, and its verdict."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist

import quotorch as qt
from quotorch._torch.machine import choose_machine
from quotorch.data import read_samples
from quotorch.metric import selection
from quotorch.models import text
from quotorch.runs.folder import Run
from quotorch.training import by_learner
from quotorch.training.assessment import CrossedHalves
from quotorch.training.plan import make_plan, with_near_copies
from quotorch.training.settings import Settings
from quotorch.training.task import prepare
from tests.data_sets import command, refusal, report_of, weights, write_images
from tests.helpers import close
from tests.metric.test_learner import spoken


@pytest.fixture(autouse=True)
def _a_short_search(monkeypatch):
    monkeypatch.setattr(by_learner, "USUAL_ITERATIONS", 3)
    monkeypatch.setattr(selection, "_PULL", {"pull": (0.1,)})
    monkeypatch.setattr(selection, "_ROWS_OF_ALL_FOLDS", 1)


@pytest.mark.parametrize(
    ("given", "method", "held_out"),
    [
        ({}, "learner", "samples"),
        ({"dim": 4, "seed": 1, "validation": 0.3, "refit": False}, "learner", "samples"),
        ({"unseen_classes": True}, "learner", "classes"),
        *(
            ({name: value}, "batch", "classes")
            for name, value in {
                "head": "plain",
                "method": "batch",
                "loss": "nca",
                "optimizer": "sgd",
                "lr": 0.1,
                "epochs": 1,
                "weight_decay": 0,
                "temperature": 1,
                "consistency": 0.1,
                "classes_per_batch": 4,
            }.items()
        ),
        ({"epochs": 1, "unseen_classes": False}, "batch", "samples"),
    ],
    ids=str,
)
def test_the_learner_is_the_default_unless_an_option_of_batches_is_given(features, given, method, held_out):
    plan = make_plan(read_samples(features), Settings.of(given))
    assert (plan.settings.method, plan.holdout.kind) == (method, held_out)


def test_a_backbone_that_is_trained_needs_batches(tmp_path):
    images = read_samples(write_images(tmp_path))
    plans = [
        make_plan(images, Settings.of({"backbone": "convnet", "finetune": one})) for one in (None, False)
    ]
    assert [plan.settings.method for plan in plans] == ["batch", "learner"]


@pytest.mark.parametrize("unseen", [False, True])
def test_a_run_is_the_learners_model_and_its_scores_are_the_learners(features, unseen):
    data = np.load(features)
    x, y = data["features"].astype(np.float32), data["labels"].astype(str)
    summary = qt.train((x, y), "run", dim=8, unseen_classes=unseen, progress=False)
    learner = qt.MetricLearner(8, unseen_classes=unseen, normalize=True, max_iterations=3).fit(x, y)
    close(qt.load("run").embed(x), learner.transform(x), 1e-4)
    assert summary["scores"]["trained"]["map_at_r"] == pytest.approx(learner.scores_["after"]["map_at_r"])
    assert (summary["helped"], summary["chosen"]) == (True, learner.settings_)
    assert summary["history"][summary["best_epoch"]].items() >= summary["scores"]["trained"].items()
    assert "The choice was" in Run("run").report.read_text(encoding="utf-8")


def test_every_form_of_the_same_data_gives_the_same_model(features):
    data = np.load(features)
    np.save("x.npy", data["features"])
    np.savetxt("y.txt", data["labels"], "%d")
    table = pd.DataFrame(data["features"]).add_prefix("f").assign(kind=data["labels"])
    table.to_csv("columns.csv")
    pd.DataFrame({"vector": list(data["features"]), "label": data["labels"]}).to_parquet("lists.parquet")
    forms = [
        [features],
        ["x.npy", "--labels", "y.txt"],
        ["lists.parquet"],
        ["columns.csv", "--label-column", "kind"],
    ]
    for out, form in enumerate(forms):
        report_of("train", *form, "--out", out, "--dim", 8)
    assert len({weights(str(out)) for out in range(4)}) == 1
    table.iloc[:, ::-1].to_csv("reversed.csv")
    assert report_of("evaluate", 3, "reversed.csv") == report_of("evaluate", 0, *forms[1])
    assert report_of("train", "columns.csv", "--out", 3, "--resume")["helped"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "learner", "--lr", 1], "--lr has no effect here: it needs another --method"),
        (["--label-column", "x"], "is no table"),
        (["--labels", "y.txt"], "--labels goes with an .npy"),
        (["--text-model", "x"], "--text-model has no effect on features"),
        (["--text-column", "a", "--embedding-column", "b"], "give only one"),
    ],
)
def test_an_option_without_effect_is_refused(features, options, message):
    assert message in refusal("train", features, "--out", "run", *options)


def measurements(seed):
    """Classes along a line through the centre, and beside it."""
    labels = np.arange(300) % 6
    centres = np.array([[-3, 0, 0], [-1, 0, 0], [1, 0, 0], [3, 0, 0], [0, 1, 1], [0, 3, 3]]) + 10
    return centres[labels] + np.random.default_rng(seed).normal(0, 0.25, (300, 3)), labels


@pytest.mark.parametrize("options", [{}, {"dim": 3}, {"epochs": 2}], ids=str)
def test_a_table_of_measurements_keeps_its_distances_at_length_one(features, options):
    (x, y), (new, _) = measurements(0), measurements(1)
    summary, model = qt.train((x, y), "run", progress=False, **options), qt.load("run")
    embeddings = model.embed(new)
    close(embeddings.norm(dim=1), torch.ones(300))
    assert embeddings.shape[1] == summary["dim"] == options.get("dim", 4)
    assert qt.evaluation.knn_error(embeddings, y, gallery=model.embed(x), gallery_labels=y) < 0.01
    assert (summary["helped"], summary["scores"]["untrained"]["map_at_r"] > 0.98) == (False, True)
    result = qt.search.evaluate("run", (new, y), clustering=False)
    assert result["untrained"]["map_at_r"] == pytest.approx(qt.evaluation.retrieval(new, y).map_at_r)
    assert result["gain"]["map_at_r"][0] < 0.005
    labels = [one["label"] for one in qt.search.Index("run", (x, y)).classify(new)]
    assert 0.9 < np.mean([label is not None for label in labels]) < 0.99


@pytest.mark.parametrize("options", [[], ["--epochs", 2]], ids=str)
def test_groups_stay_on_one_side_and_are_remembered(features, options):
    x, y, speakers = spoken(0)
    pd.DataFrame(x).add_prefix("f").assign(label=y, speaker=speakers).to_csv("said.csv", index=False)
    summary = report_of("train", "said.csv", "--out", "run", "--group-column", "speaker", *options)
    assert (summary["features"], summary["validation"]["samples"]) == (12, 300)
    assert summary["scores"]["trained"]["recall"]["1"] < 0.8
    x = spoken(1)[0]
    np.savez("new.npz", features=x, labels=y, speaker=speakers)
    distances = cdist(*[qt.load("run").embed(x)] * 2) + 1e9 * (speakers[:, None] == speakers)
    result = report_of("evaluate", "run", "new.npz", "--no-clustering")
    assert result["recall"]["1"] == pytest.approx(np.mean(y[distances.argmin(1)] == y))
    np.savez("old.npz", features=x, labels=y)
    assert "none in the gallery" in refusal("evaluate", "run", "new.npz", "--gallery", "old.npz")
    with pytest.warns(UserWarning, match="no column 'speaker'"):
        qt.search.evaluate("run", "old.npz", clustering=False)
    assert "no column 'who'" in refusal("train", "said.csv", "--out", "other", "--group-column", "who")


def test_near_copies_of_images_are_found_from_their_features(tmp_path):
    images = read_samples(write_images(tmp_path))
    plan, codes = make_plan(images, Settings.of({"backbone": "convnet", "finetune": False})), images.codes()
    sources = torch.arange(len(codes)) // 2 * len(codes) + codes
    features = torch.randn(len(codes), 30)[sources.unique(return_inverse=True)[1]]
    holdout = with_near_copies(plan, features + 0.01 * torch.randn(features.shape)).holdout
    assert not torch.isin(sources[holdout.validation], sources[holdout.training]).any()
    assert torch.isin(sources[plan.holdout.validation], sources[plan.holdout.training]).any()


def test_an_interrupted_search_resumes_under_its_settings(features, monkeypatch):
    qt.train(features, "unbroken", dim=4, seed=5, progress=False)
    with monkeypatch.context() as patch:
        patch.setattr(selection.Search, "fit", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            qt.train(features, "broken", dim=4, seed=5, progress=False)
    qt.train(features, "broken", resume=True, progress=False)
    assert weights("broken") == weights("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--unseen-classes"], ["--epochs", 12, "--lr", 0.02]], ids=str)
def test_noise_does_not_help(features, options):
    helped = 0
    for seed, random in enumerate(map(np.random.default_rng, range(12))):
        np.savez("noise.npz", features=random.normal(size=(300, 24)), labels=np.arange(300) % 30)
        printed = command("train", "noise.npz", "--out", seed, "--dim", 8, *options).stdout
        summary = json.loads(Run(str(seed)).scores.read_text())
        assert summary["helped"] or "What to try: more" in printed
        helped += summary["gain"]["map_at_r"][0] > 0
    assert helped <= 1


def test_a_half_that_picks_an_epoch_never_scores_it(features):
    plan = make_plan(read_samples(features), Settings.of({"epochs": 1}))
    halves = CrossedHalves(prepare(plan, choose_machine("cpu")), [])
    perfect = torch.eye(30)[halves.codes]
    for half in halves.halves:  # each epoch is perfect on one half alone
        halves.offer(torch.randn(60, 30).index_copy(0, half, perfect[half]))
    assert [pick.score for pick in halves.picks] == [1, 1]
    assert all(scores.mean() < 0.3 for _, scores in halves.precisions())


@pytest.mark.slow
def test_text_trains_is_cached_and_is_searched_with_a_sentence(features, tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import BoW, Dense

    topics, fillers = ["card", "loan", "fee", "pin"], [f"w{number}" for number in range(12)]
    SentenceTransformer(modules=[BoW(topics + fillers + ["one"]), Dense(17, 16)], device="cpu").save("words")
    random = np.random.default_rng(0)
    rows = [(" ".join([topic, *random.choice(fillers, 5)]), topic.upper()) for topic in topics * 30]
    pd.DataFrame(rows, columns=["message", "kind"]).to_csv("texts.csv")
    options = ["--text-column", "message", "--text-model", "words", "--dim", 3]
    assert report_of("train", "texts.csv", "--out", "run", *options)["helped"]

    encoded, encode = [], text._Network.encoded
    monkeypatch.setattr(
        text._Network, "encoded", lambda self, texts, on: encoded.extend(texts) or encode(self, texts, on)
    )
    (found,) = report_of("search", "run", "texts.csv", "w1 w2 loan w3 a//b.csv", "--sentences")["results"]
    assert ({match["label"] for match in found["matches"]}, encoded) == ({"LOAN"}, [found["query"]])
    assert found["query"] == "w1 w2 loan w3 a//b.csv"
    assert qt.load("run").classify(["pin w4", "fee w5"], ["P", "F"], ["w4 fee w6"]) == ["F"]
    assert "this run embeds text" in refusal("evaluate", "run", features)

    SentenceTransformer(modules=[BoW(topics + fillers + ["one"]), Dense(17, 16)], device="cpu").save("words")
    assert "has changed since" in refusal("search", "run", "texts.csv", "loan")
