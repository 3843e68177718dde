"""The exact search, against scipy's table of all distances."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch.nn.functional import normalize

from quotorch.evaluation import _nearest


@pytest.mark.parametrize("unit", [True, False])
@pytest.mark.parametrize(("size", "asked", "count"), [(1, 3, 2), (37, 1, 37), (5003, 41, 3), (20_011, 2, 1)])
@pytest.mark.parametrize("barring", ["none", "apart", "beyond"])
def test_it_finds_the_nearest_rows_whatever_the_blocks(size, asked, count, unit, barring, monkeypatch):
    for name, value in {"_BLOCK_SCORES": 3000, "_KEPT_SCORES": 900, "_QUERIES_AT_ONCE": 16}.items():
        monkeypatch.setattr(_nearest, name, value)
    gallery = normalize(torch.randn(size, 6)) if unit else torch.randn(size, 6)
    queries, keys = gallery[torch.randint(size, (asked,))], (torch.arange(asked) % 3, torch.arange(size) % 3)
    expected = cdist(queries, gallery)
    barred = {"none": expected < 0, "apart": (keys[0][:, None] == keys[1]).numpy(), "beyond": expected < 0.3}
    expected[barred[barring]] = np.inf
    options = {"none": {}, "apart": {"apart": keys}, "beyond": {"beyond": 0.3}}[barring]
    distances, rows = _nearest.ExactSearch(gallery).nearest(queries, count, **options)
    np.testing.assert_allclose(distances, np.sort(expected)[:, :count], atol=1e-12)
    found = distances.isfinite()
    np.testing.assert_allclose(
        np.take_along_axis(expected, rows.numpy(), 1)[found], distances[found], atol=1e-12
    )
