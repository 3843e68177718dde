"""`train` at its defaults, on data as people have it, and its verdict."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import quotorch as qt
from quotorch._torch.machine import choose_machine
from quotorch.data import read_samples
from quotorch.metric import selection
from quotorch.models import text
from quotorch.runs.folder import Run
from quotorch.training import by_learner
from quotorch.training.assessment import CrossedHalves
from quotorch.training.plan import make_plan
from quotorch.training.settings import Settings
from quotorch.training.task import prepare
from tests.data_sets import command, refusal, report_of, weights, write_images
from tests.helpers import close


@pytest.fixture(autouse=True)
def _a_short_search(monkeypatch):
    monkeypatch.setattr(by_learner, "USUAL_ITERATIONS", 3)
    monkeypatch.setattr(selection, "_MOST_REFINEMENTS", 2)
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


def test_features_whose_lengths_matter_are_not_said_to_be_helped(features):
    labels = np.arange(200) % 5
    rows = np.random.default_rng(0).normal(0, 0.05, (200, 3)) + (labels[:, None] + 3.0)
    pd.DataFrame(rows).assign(label=labels).to_csv("line.csv", index=False)
    printed = command("train", "line.csv", "--out", "run").stdout
    assert "the features from '0', '1', '2'" in printed
    assert "have a MAP@R of 100.0" in printed
    assert "What to try: `MetricLearner`" in printed
    assert qt.load("run").embed(pd.DataFrame(rows)[5:]).shape == (195, 3)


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
