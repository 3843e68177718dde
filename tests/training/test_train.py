"""Training, mostly on features, which is quick."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from pytorch_metric_learning.losses import ArcFaceLoss, MultiSimilarityLoss

import quotorch as qt
from quotorch.training import machine, report, storage
from quotorch.training.holdout import hold_out
from quotorch.training.run import Run
from tests.data_sets import TINY_NET, command, refusal, report_of, write_features, write_images

QUICK = {"dim": 8, "lr": 0.02, "epochs": 12, "progress": False}


@pytest.fixture
def features(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "_tsne", lambda *_: (None, {}))  # slow, and tested with the report
    return write_features(tmp_path / "features.npz")


def weights(run):
    return Run(run).weights.read_bytes()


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
    summary = qt.train(features, "run", **QUICK | {"lr": 0.1, "epochs": 40, "refit": False})
    scores = [entry["map_at_r"] for entry in summary["history"]]
    assert 0 < summary["best_epoch"] == np.argmax(scores) < 40
    assert scores[-1] < max(scores)
    data = np.load(features)
    codes = torch.tensor(np.unique(data["labels"].astype(str), return_inverse=True)[1])
    holdout = hold_out(codes, 0.2, seed=0)
    assert not torch.isin(codes[holdout.validation], codes[holdout.training]).any()
    held = data["features"][holdout.validation], codes[holdout.validation]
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
    assert not torch.equal(loss.W, before)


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


def test_nothing_is_overwritten(features, tmp_path):
    summary = report_of("train", features, "--out", "run", "--epochs", 1)
    before = weights("run")
    assert "finished run" in refusal("train", features, "--out", "run")
    assert "is no run" in refusal("train", features, "--out", tmp_path)
    assert "begun with --epochs 1, not 2" in refusal(
        "train", features, "--out", "run", "--resume", "--epochs", 2
    )
    assert "other data" in refusal("train", write_features("other.npz", seed=1), "--out", "run", "--resume")
    assert report_of("train", features, "--out", "run", "--resume") == summary
    assert weights("run") == before
    with Run("busy").locked():
        assert "another process" in refusal("train", features, "--out", "busy")


def test_a_newer_or_damaged_run_is_refused(features):
    qt.train(features, "run", **QUICK | {"epochs": 1})
    run = Run("run")
    run.weights.write_bytes(weights("run")[:-9])
    assert "model.safetensors is damaged" in refusal("evaluate", "run", features)
    run.description.write_text(json.dumps({"format_version": 99}))
    assert "newer quotorch" in refusal("evaluate", "run", features)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd"},
        {"method": "two-stream", "head": "quotient"},
        {"method": "episodic", "network": "relation"},
        {"consistency": 0.1, "optimizer": "rmsprop"},
        {"backbone": "convnet", "image_size": 16, "method": "episodic", "augment": "drawing"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_run_stopped_at_each_write_ends_as_an_unbroken_one(features, tmp_path, monkeypatch, settings):
    data = write_images(tmp_path / "images") if "backbone" in settings else features
    settings = QUICK | {"epochs": 4} | settings
    expected = qt.train(data, "unbroken", **settings)
    write, written = storage.write_bytes, set()

    def write_and_die(path, content):
        write(path, content)
        if (path, content) not in written:
            written.add((path, content))
            raise KeyboardInterrupt

    monkeypatch.setattr(storage, "write_bytes", write_and_die)
    with pytest.raises(KeyboardInterrupt):
        qt.train(data, "broken", **settings)
    summary = None
    while summary is None:
        with contextlib.suppress(KeyboardInterrupt):
            summary = qt.train(data, "broken", resume=True, progress=False)
    assert len(written) >= 8  # the description, four checkpoints, the weights, the report and the scores
    assert summary == expected
    assert weights("broken") == weights("unbroken")


def started(*line, ranks):
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    line = [sys.executable, *(launcher if ranks > 1 else []), *map(str, line)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, env=environment, text=True)


def launch(out, *options, ranks=1):
    return started("-m", "quotorch", "train", "--out", out, "--json", *options, ranks=ranks)


def finished(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(output)


@pytest.mark.parametrize(("ranks", "method"), [(1, "batch"), (2, "episodic")])
def test_a_killed_process_resumes(features, tmp_path, ranks, method):
    options = [write_images(tmp_path / "images"), *TINY_NET, "--epochs", 15, "--method", method]
    unbroken, doomed = (launch(out, *options, ranks=ranks) for out in ("unbroken", "broken"))
    while not Run("broken").checkpoint.exists() and doomed.poll() is None:
        time.sleep(0.01)
    doomed.send_signal(
        signal.SIGKILL if ranks == 1 else signal.SIGTERM
    )  # torchrun passes that on to its ranks
    doomed.communicate()
    assert Run("broken").state() == "unfinished"
    assert finished(launch("broken", options[0], "--resume", "--workers", 1, ranks=ranks)) == finished(
        unbroken
    )
    assert weights("broken") == weights("unbroken")


@pytest.mark.parametrize("method", [["--method", "two-stream"], ["--consistency", 0.01]], ids=lambda m: m[0])
def test_two_ranks_learn(features, method):
    assert finished(launch("run", features, "--dim", 8, "--lr", 0.03, "--epochs", 20, *method, ranks=2))[
        "helped"
    ]


def test_the_process_group_ends_with_the_training(features, tmp_path):
    """Its threads end with it. One that lives on can abort the process as Python exits."""
    (tmp_path / "script.py").write_text(
        "import weakref, quotorch, torch\n"
        "groups, nca = [], quotorch.losses.NCALoss()\n"
        "def loss(*batch):\n"
        "    groups.append(weakref.ref(torch.distributed.group.WORLD))\n"
        "    return nca(*batch)\n"
        "quotorch.train('features.npz', 'run', loss=loss, dim=8, epochs=1, progress=False)\n"
        "if torch.distributed.is_initialized() or groups[0]() is not None:\n"
        "    raise SystemExit('the group lives on')\n"
    )
    process = started("script.py", ranks=2)
    process.communicate()
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("patched", "ranks", "kind", "workers"),
    [(False, 2, "cpu", 0), (True, 2, "cpu", 3), (False, 1, "cpu", 3), (False, 2, "cuda", 3)],
)
def test_an_old_python_forks_no_workers_beside_gloo(monkeypatch, recwarn, patched, ranks, kind, workers):
    monkeypatch.setattr(machine, "_FORKS_BESIDE_GLOO", patched)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: ranks)
    with machine.joining_ranks(machine.Machine(torch.device(kind), torch.float32, 3, False)) as joined:
        assert joined.workers == workers
    assert any("without workers" in str(warning.message) for warning in recwarn) == (workers == 0)


@pytest.mark.parametrize("method", [{"method": "episodic"}, {"method": "two-stream"}, {"consistency": 0.1}])
def test_classes_too_small_for_a_method_are_named_and_spoil_nothing(features, method):
    data = np.load(features)
    kept = (data["labels"] % 3 > 0) | (np.arange(300) % 10 < 2)  # some of these classes are held out
    np.savez("uneven.npz", features=data["features"][kept], labels=data["labels"][kept])
    with pytest.warns(UserWarning, match="samples of a class: '0', '12', '15' and 7 more"):
        qt.train("uneven.npz", "run", **QUICK | {"epochs": 3} | method)
    settings = Run("run").describe()["settings"]
    assert settings.get("samples_per_class", settings.get("queries")) >= 4


def test_the_class_weights_are_shown_even_if_an_earlier_epoch_is_kept(features):
    summary = qt.train(features, "run", **QUICK | {"method": "episodic", "lr": 1e-9, "epochs": 2})
    assert summary["kept_before_switch"]
    assert "Class weights ω" in Run("run").report.read_text(encoding="utf-8")
