import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

from quotorch.evaluation import _ranking, clustering, knn_error, retrieval
from quotorch.evaluation._retrieval import score_queries


def looped(x, labels, gallery=None, gallery_labels=None):
    """Recall@1, Recall@3, MAP@R, R-precision, and the 1-NN error."""
    references, classes = (x, labels) if gallery is None else (gallery, gallery_labels)
    rows, wrong = [], 0
    for i, query in enumerate(x.double()):
        distances = (references.double() - query).square().sum(1).tolist()
        pairs = [
            (d, classes[j] == labels[i]) for j, d in enumerate(distances) if gallery is not None or j != i
        ]
        hits = [hit for _, hit in sorted(pairs)]  # at one distance, misses sort first
        wrong += not hits[0]
        if r := sum(hits):
            precision = sum(sum(hits[: k + 1]) / (k + 1) for k in range(r) if hits[k]) / r
            rows.append([any(hits[:1]), any(hits[:3]), precision, sum(hits[:r]) / r])
    return [*np.mean(rows, 0), wrong / len(x)]


def ours(x, labels, gallery=None, gallery_labels=None):
    scores = retrieval(x, labels, ks=(1, 3), gallery=gallery, gallery_labels=gallery_labels)
    error = knn_error(x, labels, gallery=gallery, gallery_labels=gallery_labels)
    return [scores.recall[1], scores.recall[3], scores.map_at_r, scores.r_precision, error]


POINTS = {
    "gaussian": lambda n: torch.randn(n, 5),
    "ties": lambda n: torch.randint(3, (n, 3)).float(),
    "duplicates": lambda n: torch.randn(9, 5)[torch.randint(9, (n,))],
    "collapsed": lambda n: torch.ones(n, 4),
    "far from the origin": lambda n: torch.randn(n, 5) + 1e4,
    "tight clusters": lambda n: 100 * torch.randn(3, 5)[torch.arange(n) % 3] + 0.05 * torch.randn(n, 5),
    "an outlier": lambda n: torch.cat([torch.randn(n - 1, 5), torch.full((1, 5), 1e6)]),
    "huge": lambda n: 1e30 * torch.randn(n, 5),
    "tiny": lambda n: 1e-30 * torch.randn(n, 5),
}


@pytest.mark.parametrize("points", POINTS)
@given(count=st.integers(12, 50), seed=st.integers(0, 999))
def test_scores_equal_a_plain_loop_in_any_order(points, dtype, device, count, seed):
    torch.manual_seed(seed)
    x, labels = POINTS[points](count).to(device, dtype), torch.randint(5, (count,)).tolist()
    labels[0] = labels[-1]
    scores = ours(x, labels)
    assert scores == pytest.approx(looped(x, labels), abs=1e-12)
    order = torch.randperm(count)
    assert ours(x[order], [labels[i] for i in order]) == scores
    split = (x[:5], labels[:5], x[5:], labels[5:])
    assert ours(*split) == pytest.approx(looped(*split), abs=1e-12)


@pytest.mark.parametrize("points", POINTS)
def test_large_classes_beside_small_ones(points, dtype, monkeypatch):
    monkeypatch.setattr(_ranking, "_LONG_RANKING", 5)
    monkeypatch.setattr(_ranking, "_LONG_CHUNK_ENTRIES", 700)
    x, labels = POINTS[points](60).to(dtype), [0] * 35 + [1] * 12 + [2, 3, 4] * 4 + [5]
    order = torch.randperm(60)
    scores = ours(x, labels)
    assert scores == pytest.approx(looped(x, labels), abs=1e-12)
    x, labels = x[order], [labels[i] for i in order]
    assert ours(x, labels) == scores
    split = (x[:15], labels[:15], x[15:], labels[15:])
    assert ours(*split) == pytest.approx(looped(*split), abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("points", ["gaussian", "ties"])
def test_long_rows_in_many_chunks(points, monkeypatch):
    monkeypatch.setattr(_ranking, "_CHUNK_ENTRIES", 50_000)
    x, labels = POINTS[points](1003), (torch.arange(1003) // 4).tolist()
    x += 3 * POINTS[points](251)[labels]
    assert ours(x, labels) == pytest.approx(looped(x, labels), abs=1e-12)


def test_scores_equal_pytorch_metric_learning():
    labels = torch.randint(40, (500,))
    x = torch.randn(40, 8)[labels] + torch.randn(500, 8)
    names = ("precision_at_1", "mean_average_precision_at_r", "r_precision")
    theirs = AccuracyCalculator(include=names, device=torch.device("cpu")).get_accuracy(x, labels)
    scores = retrieval(x.numpy(), [f"class {label}" for label in labels.tolist()])
    assert [scores.recall[1], scores.map_at_r, scores.r_precision] == pytest.approx(
        [theirs[n] for n in names]
    )


@pytest.mark.slow
def test_memory_is_chunked():
    with torch.profiler.profile(profile_memory=True) as profile:
        retrieval(torch.randn(12_000, 4), torch.arange(12_000) // 3)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 12_000**2


def test_lone_queries_are_left_out_and_k_may_exceed_the_gallery():
    scores = retrieval([[0], [1], [3], [9]], [2**70, 5, 2**70, -1], ks=(1, 100))
    assert (scores.queries, scores.recall) == (2, {1: 0.0, 100: 1.0})


def test_clustering_scores_equal_their_definitions():
    blobs, labels = [0] * 5 + [1] * 4 + [2] * 3, list("aaaabbbbcccc")
    scores = clustering(100 * torch.eye(3)[blobs] + torch.randn(12, 3), labels)

    def entropy(items):
        return -sum(n / 12 * math.log(n / 12) for n in Counter(items).values())

    mutual = entropy(blobs) + entropy(labels) - entropy(zip(blobs, labels, strict=True))
    pairs = [(blobs[i] == blobs[j], labels[i] == labels[j]) for i, j in itertools.combinations(range(12), 2)]
    both = pairs.count((True, True))
    precision, recall = (both / sum(column) for column in zip(*pairs, strict=True))
    assert scores.nmi == pytest.approx(2 * mutual / (entropy(blobs) + entropy(labels)))
    assert scores.f1 == pytest.approx(2 * precision * recall / (precision + recall))


@pytest.mark.parametrize("score", [retrieval, knn_error, clustering])
@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (torch.randn(4, 2), [0, 0, 1], "4 rows for 3 labels"),
        (torch.randn(4), [0, 0, 1, 1], r"shape \(4,\)"),
        (torch.randn(2, 2), torch.zeros(2, 1).long(), r"shape \(2, 1\)"),
        (torch.tensor([[0.0], [torch.nan]]), [0, 0], "first in row 1"),
        (torch.tensor([[-torch.inf], [0.0]]), [0, 0], "first in row 0"),
    ],
)
def test_bad_input_is_explained(score, x, labels, message):
    with pytest.raises(ValueError, match=message):
        score(x, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gallery": torch.randn(2, 3), "gallery_labels": [0, 1]}, "2 wide and the gallery 3"),
        ({"gallery": torch.randn(2, 2)}, "both gallery and gallery_labels"),
        ({"gallery": torch.randn(2, 2), "gallery_labels": [7, 8]}, "no query has a reference"),
        ({"ks": (0,)}, "ks is 0"),
    ],
)
def test_bad_requests_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        retrieval(torch.randn(4, 2), [0, 0, 1, 1], **options)


@pytest.mark.parametrize("scale", [1e-200, 1e80, 1e200])
def test_float64_scores_ignore_the_scale(scale):
    x, labels = torch.randn(300, 8, dtype=torch.float64), torch.arange(300) // 4
    assert retrieval(x * scale, labels) == retrieval(x, labels)


def test_clustering_follows_its_seed():
    x, labels = torch.randn(200, 8), torch.arange(200) // 10
    assert clustering(x, labels, seed=1) == clustering(x, labels, seed=1) != clustering(x, labels, seed=2)


def test_queries_that_are_rows_of_the_gallery_do_not_find_themselves(device):
    x, y = torch.randn(300, 8, device=device), torch.arange(300) % 5
    order = torch.randperm(300)
    assert retrieval(x[order], y[order], gallery=x, gallery_labels=y) == retrieval(x, y)
    assert knn_error(x[:40].half(), y[:40], gallery=x.double(), gallery_labels=y) > 0.5
    few = torch.cat([x[:10], torch.randn(90, 8, device=device)])
    nearest = torch.cdist(few, x).argmin(1).cpu()
    assert knn_error(few, y[:100], gallery=x, gallery_labels=y) == (y[nearest] != y[:100]).sum().item() / 100
    codes = (x[:, :4] > 0).float()
    classes = (codes @ torch.tensor([1.0, 2, 4, 8], device=device)).long()
    firsts = [classes.tolist().index(one) for one in range(16)]
    assert knn_error(codes, classes, gallery=codes[firsts], gallery_labels=classes[firsts]) == 0
    assert retrieval(codes[:50], classes[:50], gallery=codes, gallery_labels=classes).map_at_r == 1


@pytest.mark.parametrize("classes", [2, 30])
def test_a_query_never_finds_its_own_group(device, classes):
    x, y, groups = torch.randn(200, 4), torch.arange(200) % classes, torch.randint(7, (200,))
    scores = score_queries(x.to(device), y, apart=(groups, groups))
    for place in range(0, len(scores.rows), 17):
        row = scores.rows[place]
        others = groups != groups[row]
        hits = (y[others] == y[row])[(x[others] - x[row]).norm(dim=1).argsort()].double()
        hits = hits[: int(hits.sum())]
        expected = (hits * hits.cumsum(0) / torch.arange(1, len(hits) + 1)).mean()
        assert float(scores.average_precision[place]) == pytest.approx(float(expected))
