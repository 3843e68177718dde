"""Training, mostly on features, which is quick."""

import numpy as np
import pytest
import torch
from pytorch_metric_learning.losses import ArcFaceLoss, MultiSimilarityLoss

import quotorch as qt
from quotorch.metric.splits import split
from quotorch.runs.folder import Run
from tests.data_sets import (
    QUICK,
    command,
    refusal,
    weights,
    write_features,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"head": "quotient", "loss": "triplet", "optimizer": "sgd", "lr": 0.2},
        {"head": "plain", "loss": "npair", "optimizer": "rmsprop"},
        {"loss": MultiSimilarityLoss()},
        {"loss": lambda embeddings, labels: qt.losses.NCALoss(temperature=0.3)(embeddings, labels)},
        {"method": "two-stream"},
        {"method": "two-stream", "head": "quotient", "terms": "graph", "positives": "all"},
        {"consistency": 0.01, "loss": "binomial", "head": "plain"},
        {"consistency": 0.01, "loss": "triplet", "consistency_form": "propagated", "groups": 3},
        {"method": "episodic"},
        {"method": "episodic", "loss": "baseline", "head": "plain", "shots": 3},
        {"method": "episodic", "loss": "lmnc", "network": "relation", "head": "quotient"},
    ],
    ids=lambda settings: "-".join(str(value)[:12] for value in settings.values()),
)
def test_every_method_learns_what_pca_misses(features, settings):
    summary = qt.train(features, "run", **QUICK | {"epochs": 30} | settings)
    assert summary["helped"]
    unseen = np.load(write_features("unseen.npz", seed=1))
    embeddings = qt.load("run").embed(unseen["features"])
    scores = [qt.evaluation.retrieval(x, unseen["labels"]).map_at_r for x in (embeddings, unseen["features"])]
    assert scores[0] > scores[1] + 0.3


def test_the_best_epoch_is_kept_and_its_scores_are_those_of_unseen_classes(features):
    summary = qt.train(features, "run", **QUICK | {"lr": 0.1, "epochs": 40, "refit": False, "seed": 2})
    scores = [entry["map_at_r"] for entry in summary["history"]]
    assert 0 < summary["best_epoch"] == np.argmax(scores) < 40
    assert scores[-1] < max(scores)
    data = np.load(features)
    codes = torch.tensor(np.unique(data["labels"], return_inverse=True)[1])
    holdout = split(codes, torch.arange(len(codes)), 0.2, by_classes=True, seed=2)
    assert not torch.isin(codes[holdout.scored], codes[holdout.fitted]).any()
    held = data["features"][holdout.scored], codes[holdout.scored]
    assert qt.evaluation.retrieval(qt.load("run").embed(held[0]), held[1]).map_at_r == pytest.approx(
        max(scores)
    )
    raw = qt.evaluation.retrieval(torch.nn.functional.normalize(torch.tensor(held[0])), held[1])
    assert summary["scores"]["untrained"]["map_at_r"] == pytest.approx(raw.map_at_r)


def test_refitting_uses_all_the_data(features):
    summary = qt.train(features, "refit", **QUICK)
    qt.train(features, "all", **QUICK | {"validation": 0, "epochs": summary["best_epoch"]})
    assert weights("refit") == weights("all")


def test_it_says_when_training_did_not_help(features):
    np.savez(
        "easy.npz",
        features=np.eye(3).repeat(9, 0) + np.random.default_rng(0).random((27, 3)) / 99,
        labels=np.arange(27) // 9,
    )
    result = command("train", "easy.npz", "--out", "run", "--epochs", 2)
    assert "Training didn't help" in result.stdout
    assert "held out from the training classes" in result.stdout


def test_a_loss_with_parameters_trains_them(features):
    loss = ArcFaceLoss(num_classes=30, embedding_size=8)
    before = loss.W.detach().clone()
    qt.train(features, "run", loss=loss, **QUICK)
    assert not torch.equal(loss.W.cpu(), before)


def test_a_class_of_one_is_named_and_changes_nothing(features):
    data = np.load(features)
    np.savez("more.npz", features=np.vstack([data["features"], np.ones(24)]), labels=[*data["labels"], 77])
    qt.train(features, "clean", **QUICK)
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="one sample.*'77'"):
        qt.train("more.npz", "more", **QUICK)
    assert weights("more") == weights("clean")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dim", 25], "only 24 features"),
        (["--lr", "nan"], "--lr is nan"),
        (["--head", "steifel"], "'stiefel'"),
        (["--finetune"], "--finetune has no effect"),
        (["--backbone", "convnet"], "--backbone has no effect"),
        (["--margin", 1], "needs --loss triplet"),
        (["--ways", 5], "needs --method episodic"),
        (["--method", "episodic", "--loss", "nca"], "takes no --loss nca"),
        (["--method", "episodic", "--shots", 10], "class '0' has 10 of the 11"),
        (["--classes-per-batch", 99], "24 classes"),
        (["--validation", 1], "from 0 to 0.5"),
        (["--device", "cuda:99"], "not available"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(features, tmp_path, options, message):
    assert message in refusal("train", features, "--out", "run", *options)
    assert not (tmp_path / "run").exists()


def test_an_unknown_setting_is_refused(features):
    with pytest.raises(ValueError, match="did you mean 'epochs'"):
        qt.train(features, "run", epoch=3)


@pytest.mark.parametrize("method", [{"method": "episodic"}, {"method": "two-stream"}, {"consistency": 0.1}])
def test_classes_too_small_for_a_method_are_named_and_spoil_nothing(features, method):
    data = np.load(features)
    kept = (data["labels"] % 3 > 0) | (np.arange(300) % 10 < 2)  # some of these classes are held out
    np.savez("uneven.npz", features=data["features"][kept], labels=data["labels"][kept])
    with pytest.warns(UserWarning, match="samples of a class: '0', '12', '15' and 7 more"):
        qt.train("uneven.npz", "run", **QUICK | {"epochs": 3} | method)
    settings = Run("run").describe().settings
    assert settings.get("samples_per_class", settings.get("queries")) >= 4


def test_the_class_weights_are_shown_even_if_an_earlier_epoch_is_kept(features):
    summary = qt.train(features, "run", **QUICK | {"method": "episodic", "lr": 1e-9, "epochs": 2})
    assert summary["kept_before_switch"]
    assert "Class weights ω" in Run("run").report.read_text(encoding="utf-8")
