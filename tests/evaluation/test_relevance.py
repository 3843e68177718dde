"""`ranking`, against scikit-learn's nDCG and a plain loop."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import ndcg_score

from quotorch.evaluation import _relevance, ranking


@pytest.mark.parametrize("k", [1, 10, 500])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-25, 0), (1, 1e6)])
def test_the_scores_equal_an_independent_implementation(device, monkeypatch, k, scale, shift):
    monkeypatch.setattr(_relevance, "_DOCUMENTS_AT_ONCE", 128)
    random = np.random.default_rng(0)
    queries, documents = (scale * random.normal(size=(count, 5)) + shift for count in (40, 300))
    relevant = random.random((40, 300)) < np.geomspace(1e-3, 0.6, 40)[:, None]
    pairs, asked = np.argwhere(relevant), relevant.any(1)
    scores = ranking(torch.tensor(queries, device=device), documents, [*pairs[::-1], *pairs[:9]], k=k)
    distances, relevant = cdist(queries[asked], documents), relevant[asked]
    hits = np.take_along_axis(relevant, distances.argsort(1), 1)[:, :k]
    assert scores.ndcg == pytest.approx(ndcg_score(relevant, -distances, k=k))
    assert scores.mrr == pytest.approx(np.mean([1 / (row.argmax() + 1) if row.any() else 0 for row in hits]))
    assert scores.recall == pytest.approx(np.mean(hits.sum(1) / relevant.sum(1)))
    assert scores.queries == asked.sum() < 40


def test_ties_count_against_the_query():
    assert ranking(np.ones((1, 3)), np.ones((50, 3)), [(0, row) for row in range(30)]).ndcg == 0
    assert ranking(np.eye(2), np.vstack([np.eye(2)] * 2)).mrr == 0.5


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (None, "give pairs"),
        ([[0, 3]], "pair 0 names row 3 of the documents"),
        ([[0, 0], [-1, 0]], "pair 1 names row -1 of the queries"),
        ([[0, 1, 2], [0, 1, 2]], r"shape \(2, 3\)"),
        ([["q1", "d1"]], "give integers"),
        ([], "give integers"),
    ],
)
def test_a_mistake_is_named(pairs, message):
    with pytest.raises(ValueError, match=message):
        ranking(np.eye(4), np.eye(4)[:3], pairs)
