"""Inputs and accidents that must give neither a wrong model in silence nor lost work."""

import json
import multiprocessing
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import tqdm
from PIL import Image
from pytorch_metric_learning import losses, miners

import quotorch as qt
from quotorch._util.progress import Bar
from quotorch.data import batches, read_samples
from quotorch.data.memory import samples_in_memory
from quotorch.training import job
from tests.data_sets import QUICK, TINY_NET, command, refusal, report_of, weights, write_images

BRIEF = QUICK | {"epochs": 2}


def stopped(features, run, monkeypatch, **settings):
    with monkeypatch.context() as patch:
        patch.setattr(job, "_save", lambda *_: None)
        qt.train(features, run, **BRIEF | settings)


@pytest.mark.parametrize("mark", [-3.4e38, 9.97e36, 1e20, 1e9])
@pytest.mark.parametrize("rows", [[17], slice(17, None)], ids=["one", "most"])
def test_an_absurd_cell_is_named(mark, rows, features):
    x, y = np.load(features).values()
    qt.train(features, "clean", **BRIEF)
    x[rows, 3] = mark
    np.savez("marked.npz", features=x, labels=y)
    assert "row 17 of the features" in refusal("train", "marked.npz", "--out", "run")
    assert "row 17 of the features" in refusal("embed", "clean", "marked.npz")
    with pytest.raises(ValueError, match="row 17 of the features"):
        qt.load("clean").embed(x)


def test_the_scale_of_the_features_changes_no_score(features):
    x, y = np.load(features).values()
    usual, *scaled = (qt.train((x * 2.0**power, y), f"run{power}", **BRIEF) for power in (0, 64, -70))
    assert [one["scores"] for one in scaled] == [usual["scores"]] * 2


def test_a_smaller_mark_is_refused_unless_it_is_meant(features):
    x, y = np.load(features).values()
    x[5, 2] = -9999
    with pytest.raises(ValueError, match="row 5 of the features has -9999 in column 2"):
        qt.train((x, y), "run", **BRIEF)
    assert qt.train((x, y), "run", keep_extremes=True, **BRIEF)["features"] == 24


def test_integer_labels_are_in_numeric_order_except_in_an_older_run(features, monkeypatch):
    assert read_samples(features).codes().tolist() == np.load(features)["labels"].tolist()
    stopped(features, "new", monkeypatch)
    shutil.copytree("new", "old")
    description = json.loads(Path("old/run.json").read_text())
    del description["numeric_order"]
    Path("old/run.json").write_text(json.dumps(description))
    seen = []
    monkeypatch.setattr(
        job, "prepare", lambda plan, *_: seen.append(plan.samples.codes()[20].item()) or 1 / 0
    )
    for run in ("new", "old"):
        with pytest.raises(ZeroDivisionError):
            qt.train(features, run, resume=True)
    assert seen == [2, sorted(map(str, range(30))).index("2")]


@pytest.mark.parametrize(
    "labels", [np.float64(2**53) + np.arange(300) % 3, np.float32(2**24 + np.arange(300) % 3)]
)
def test_float_labels_that_may_have_merged_are_refused(labels, features):
    np.savez("big.npz", features=np.load(features)["features"], labels=labels)
    assert "too large" in refusal("train", "big.npz", "--out", "run")


def test_labels_that_are_objects_are_read_as_an_array_of_them_is():
    def labels(*values):
        return samples_in_memory((np.eye(len(values)), pd.Series(values, dtype=object))).labels

    assert labels(1, 1.0, np.float32(1), 2**60, "a") == ["1", "1", "1", str(2**60), "a"]
    assert labels(0.5, 1) == ["0.5", "1"]
    with pytest.raises(ValueError, match="too large"):
        labels("a", 2.0**53)


def test_a_data_frames_columns_are_found_by_name(features):
    x, y = np.load(features).values()
    frame = pd.DataFrame(x).add_prefix("c")
    qt.train((frame, y), "run", **BRIEF)
    model, other = qt.load("run"), frame[frame.columns[::-1]].assign(note="text")
    for same in (other, pd.DataFrame(x), x.astype(">f4"), x.astype(np.longdouble)):
        assert torch.equal(model.embed(same), model.embed(x))
    by_name, by_place = (
        qt.search.evaluate("run", (one[10:], y[10:]), clustering=False, progress=False) for one in (other, x)
    )
    assert by_name == by_place
    with pytest.raises(ValueError, match="trained on: c3"):
        model.embed(other.drop(columns="c3"))


def test_a_pandas_index_is_no_position(features):
    qt.train(features, "run", **BRIEF)
    model, (x, y) = qt.load("run"), np.load(features).values()
    expected = model.embed(x[5:])
    for column in (pd.DataFrame(x), pd.Series(list(x)), pd.DataFrame({"embedding": x.tolist()})):
        assert torch.equal(model.embed(column[5:]), expected)
    assert model.classify(pd.DataFrame(x)[::-1], pd.Series(y)[::-1], x[:40]) == model.classify(x, y, x[:40])


def test_one_class_is_warned_of_by_the_library():
    for score in (qt.evaluation.retrieval, qt.evaluation.knn_error, qt.evaluation.clustering):
        with pytest.warns(UserWarning, match="all of one class"):
            score(torch.randn(9, 3), [4] * 9)


def test_weights_that_a_function_hides_are_refused_and_a_module_trains_them(features):
    proxies, miner = losses.ProxyAnchorLoss(30, 8), miners.MultiSimilarityMiner()
    with pytest.raises(ValueError, match=r"shape \(30, 8\) that would never be trained"):
        qt.train(features, "run", loss=lambda x, y: proxies(x, y, miner(x, y)), **BRIEF)
    before = proxies.proxies.detach().clone()
    qt.train(features, "run", loss=proxies, **BRIEF)
    assert not torch.equal(proxies.proxies, before)


def test_a_plain_tensor_of_weights_is_refused_and_a_hidden_memory_is_warned_of(features):
    proxies, memory = torch.randn(30, 8, requires_grad=True), losses.CrossBatchMemory(losses.NCALoss(), 8)
    with pytest.raises(ValueError, match=r"shape \(30, 8\) that would never be trained"):
        qt.train(
            features,
            "run",
            loss=lambda x, y: torch.nn.functional.cross_entropy(x @ proxies.T.to(x), y),
            **BRIEF,
        )
    with pytest.warns(
        UserWarning, match="CrossBatchMemory, whose memory"
    ):  # and a step's own leaf is no weight
        qt.train(
            features, "run", loss=lambda x, y: memory(x, y) * torch.ones((), requires_grad=True), **BRIEF
        )


def test_a_memory_of_batches_starts_empty_for_the_refit_and_resumes_as_it_was(features, monkeypatch):
    def memory():
        loss = losses.CrossBatchMemory(losses.ContrastiveLoss(), 8, memory_size=300)
        loss.register_forward_pre_hook(
            lambda it, _: states.append((it.queue_idx, it.has_been_filled, bool(it.embedding_memory.any())))
        )
        return loss

    states = []
    qt.train(features, "whole", loss=memory(), **BRIEF)
    assert [state for state in states if not state[2]] == [(0, False, False)] * 2
    with monkeypatch.context() as patch:
        patch.setattr("quotorch.training.loop._check_health", lambda epoch, *_: 1 / (2 - epoch))
        with pytest.raises(ZeroDivisionError):
            qt.train(features, "broken", loss=memory(), **BRIEF)
    qt.train(features, "broken", loss=memory(), resume=True, progress=False)
    assert weights("broken") == weights("whole")


def test_a_run_that_another_process_finishes_meanwhile_is_left_alone(features, monkeypatch):
    stopped(features, "run", monkeypatch)
    plan = job.make_plan

    def overtaken(*arguments, **options):
        monkeypatch.setattr(job, "make_plan", plan)
        qt.train(features, "run", resume=True, progress=False)
        monkeypatch.setattr(job, "prepare", None)
        return plan(*arguments, **options)

    monkeypatch.setattr(job, "make_plan", overtaken)
    assert qt.train(features, "run", resume=True) == json.loads(Path("run/scores.json").read_text())


def test_resuming_a_finished_run_names_damaged_weights(features):
    qt.train(features, "run", **BRIEF)
    Path("run/model.safetensors").write_bytes(Path("run/model.safetensors").read_bytes()[:-9])
    assert "model.safetensors is damaged" in refusal("train", features, "--out", "run", "--resume")


def test_a_report_that_fails_costs_only_the_report(features, monkeypatch):
    qt.train(features, "whole", **BRIEF)
    monkeypatch.setattr(job, "render_report", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="report could not be drawn"):
        qt.train(features, "run", **BRIEF)
    assert (weights("run"), job.Run("run").state()) == (weights("whole"), "finished")


@pytest.mark.parametrize("allocate", [lambda *_, **__: torch.empty(2**50), lambda *_, **__: np.empty(2**50)])
def test_running_out_of_memory_is_one_line(allocate, features, monkeypatch):
    monkeypatch.setattr(job, "make_plan", allocate)
    assert "not enough memory" in refusal("train", features, "--out", "run")


def test_the_training_data_is_known_with_ready_groups_too(features):
    for group in ("shop", "street"):
        write_images(Path("photos") / group, count=4)
    report_of("train", "photos", "--out", "run", *TINY_NET, "--epochs", 1, "--grouped")
    assert "trained on" in command("evaluate", "run", "photos").stderr


def test_no_global_state_is_changed(features, monkeypatch):
    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            warnings.filters[:],
        )

    def work(run):
        qt.train(write_images(Path(run + "-photos")), run, backbone="convnet", image_size=16, **BRIEF)
        qt.search.evaluate(run, run + "-photos", progress=False)

    work("first")  # other libraries add warning filters as they are imported
    monkeypatch.setattr(torch.cuda, "manual_seed_all", None)
    before = state()
    work("second")
    assert state() == before


def test_what_libraries_do_on_their_first_use_is_undone(features, monkeypatch):
    monkeypatch.setattr(job, "render_report", lambda *_: str((random.random(), multiprocessing.RLock())))
    state, method = random.getstate(), multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    try:
        qt.train(features, "run", **BRIEF)
        assert (random.getstate(), multiprocessing.get_start_method(allow_none=True)) == (state, None)
    finally:
        multiprocessing.set_start_method(method, force=True)


def test_a_progress_bar_leaves_the_start_method_open(monkeypatch):
    monkeypatch.delattr(tqdm.tqdm, "_lock", raising=False)  # as in a program that has drawn no bar yet
    monkeypatch.setattr(tqdm.std.TqdmDefaultWriteLock, "create_mp_lock", None)
    assert list(Bar(range(2))) == [0, 1]


def test_embed_names_a_doubtful_image(features):
    qt.train(write_images(Path("photos")), "run", backbone="convnet", image_size=16, **BRIEF)
    Image.fromarray(np.arange(256, dtype=np.uint16).reshape(16, 16)).save("deep.png")
    with pytest.warns(UserWarning, match=r"deep\.png"):
        qt.load("run").embed(["deep.png"])


def test_where_processes_are_spawned_threads_load_the_same_batches(features, monkeypatch):
    options = [write_images(Path("photos")), *TINY_NET, "--epochs", 1]
    report_of("train", *options, "--out", "alone")
    monkeypatch.setattr(batches.multiprocessing, "get_start_method", lambda **_: "spawn")
    monkeypatch.setattr(batches, "DataLoader", None)
    report_of("train", *options, "--out", "threads", "--workers", 2)
    assert weights("threads") == weights("alone")
