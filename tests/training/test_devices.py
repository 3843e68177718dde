"""What GPU users set around us: a default device, deterministic mode and a backbone's precision."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import quotorch as qt
from quotorch.evaluation import _ranking
from quotorch.metric import selection
from quotorch.metric.neighbourhoods import Chunk, Neighbourhoods
from quotorch.models.backbones import Backbone
from quotorch.search import loaded_run
from quotorch.training import by_learner
from tests.conftest import needs_cuda
from tests.data_sets import picture
from tests.metric.test_learner import quiet_signal
from tests.metric.test_pairs import matches


def everything(folder, device, loss):
    """Each kind of work, from arrays."""
    (x, y), place = quiet_signal(6, 12, noise_columns=2), {"device": device, "progress": False}
    on_device = torch.tensor(x, device=device)
    learner = qt.MetricLearner(4, max_iterations=1, normalize=True, device=device).fit(
        x, y, groups=np.arange(72) // 2
    )
    results = [
        qt.evaluation.retrieval(on_device, y),
        qt.evaluation.knn_error(on_device, y, gallery=x, gallery_labels=y),
        qt.evaluation.ranking(on_device, x + 1),
        qt.evaluation.few_shot(on_device, y, episodes=5),
        qt.evaluation.clustering(on_device, y),
        list(qt.samplers.TwoStreamSampler(y, classes_per_batch=2)),
        learner.transform(x).tolist(),
        qt.MetricLearner(device=device).fit_pairs(*matches(0, 40)).scores_,
        qt.train((x, y), f"{folder}-steps", epochs=1, loss=loss, **place)["scores"],
        qt.train((x, y), folder, **place)["scores"],
        qt.load(folder, device=device).embed(x).tolist(),
        qt.search.evaluate(folder, (x + 0.1, y), gallery=(x, y), clustering=False, **place),
        qt.search.audit(folder, (x, y), **place),
    ]
    index = qt.search.Index(folder, (x, y), **place)
    index.add((x[:1], y[:1], ["new"]))
    index.remove("0")
    index.save(f"{folder}.npz")
    return [*results, index.search(x[:2]), index.classify(x[:2], accept=0.8)]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


# A tensor on "meta" has no values, so any that is made without a device fails as one on a GPU would.
@pytest.mark.parametrize(
    ("device", "default"), [("cpu", "meta"), pytest.param("cuda", "cuda", marks=needs_cuda)]
)
def test_a_default_device_and_deterministic_mode_change_nothing(features, monkeypatch, device, default):
    monkeypatch.setattr(by_learner, "USUAL_ITERATIONS", 1)
    monkeypatch.setattr(selection, "_ROWS_OF_ALL_FOLDS", 1)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    defaults = []

    def loss(embeddings, labels):
        defaults.append(torch.zeros(1).device.type)
        return (embeddings[:, 0] - labels).square().mean()

    with deterministic():
        expected = everything("first", device, loss)
        with torch.device(default):
            assert everything("second", device, loss) == expected
    assert (defaults[0], defaults[-1]) == ("cpu", default)


def test_the_learners_loss_reads_no_value():
    chunk = Chunk(torch.empty(600, 5, device="meta"), torch.arange(600) // 7, torch.arange(600) // 2)
    assert Neighbourhoods(0.1, 0.3, True).of([chunk], torch.empty(5, 3, device="meta")).is_meta


class Reads(TorchDispatchMode):
    """Counts the operations for which a GPU would have to be waited for."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        by_mask = name == "index" and any(one is not None and one.dtype == torch.bool for one in args[1])
        to_host = name == "_to_copy" and str(kwargs.get("device")) == "cpu"
        self.count += by_mask or to_host or name in ("_local_scalar_dense", "nonzero")
        return op(*args, **(kwargs or {}))


def test_retrieval_waits_no_more_often_for_more_chunks(device, monkeypatch):
    x, y, counts = torch.randn(200, 8, device=device), torch.arange(200) // 4, []
    for entries in (10**6, 5000):
        monkeypatch.setattr(_ranking, "_CHUNK_ENTRIES", entries)
        with Reads() as reads:
            qt.evaluation.retrieval(x, y)
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


def test_an_index_in_another_precision_than_its_run_is_known_again(features, monkeypatch, device):
    monkeypatch.setattr(loaded_run, "has_fast_bfloat16", lambda: True)
    monkeypatch.setattr(by_learner, "USUAL_ITERATIONS", 0)
    images, place = Path("images"), {"device": str(device), "workers": 0, "progress": False}
    for row in range(48):  # the labels are noise, so all that a model learns of them is flattery
        (images / str(row % 4)).mkdir(parents=True, exist_ok=True)
        picture(row, 0).save(images / f"{row % 4}/{row}.png")
    net = {"backbone": "convnet", "image_size": 16, "dim": 16, "finetune": False, "mirror": False}
    qt.train(images, "run", precision="float32", validation=0.4, **net, **place)
    assert json.loads(Path("run/run.json").read_text(encoding="utf-8"))["precision"] == "float32"
    view = Backbone.view

    def rounding_as_a_deep_network(self, x):
        return view(self, x) * (
            1 if self.precision == torch.float32 else 1 + 0.015 * x.new_ones(64).cumsum(0).sin()
        )

    monkeypatch.setattr(Backbone, "view", rounding_as_a_deep_network)
    exact = qt.search.Index("run", images, **place)
    qt.search.Index("run", images, precision="bfloat16", **place).save("index.npz")
    rounded = qt.search.Index("run", "index.npz", **place)
    assert np.median(np.linalg.norm(exact.embeddings - rounded.embeddings, axis=1)) > 0.03
    for index in (exact, rounded):  # each embeds its queries as it did its items
        assert max(one["matches"][0]["distance"] for one in index.search(images)) < 0.01
    query = [images / "0/0.png"]
    thresholds = [index.classify(query, accept=0.8)[0]["threshold"] for index in (exact, rounded)]
    assert thresholds[1] == pytest.approx(thresholds[0], rel=0.03)
    mixed = place | {"precision": "float32"}
    with pytest.warns(UserWarning, match="trained on|holds none"):
        alone, against = (
            qt.search.evaluate("run", images, gallery=one, clustering=False, **mixed)
            for one in (None, "index.npz")
        )
    assert against["map_at_r"] == pytest.approx(alone["map_at_r"], abs=0.02)
    with pytest.raises(ValueError, match="most of the calibration data is in the gallery"):
        qt.search.Index("run", "index.npz", **mixed).classify(query, accept=0.8, calibration=images)
