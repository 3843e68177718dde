"""Exact nearest-neighbour search."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quotorch._machine import Machine
from quotorch.data import Samples
from quotorch.models.embedder import Embedder
from quotorch.search.embedding import embed_samples

_CHUNK_ENTRIES = 2**23


def search_samples(
    model: Embedder, queries: Sequence[Samples], gallery: Samples, count: int, machine: Machine
) -> list[dict[str, Any]]:
    """For each query, its name and its `count` nearest samples of the gallery."""
    embeddings = torch.cat([embed_samples(model, part, machine) for part in queries])
    distances, rows = nearest(embeddings, embed_samples(model, gallery, machine), count)
    names = [name for part in queries for name in part.names]
    return [
        {
            "query": name,
            "matches": [
                {"path": gallery.names[row], "label": gallery.labels[row], "distance": distance}
                for distance, row in zip(its_distances, its_rows, strict=True)
            ],
        }
        for name, its_distances, its_rows in zip(names, distances.tolist(), rows.tolist(), strict=True)
    ]


def nearest(queries: Tensor, gallery: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each query's distances to its nearest rows, and those rows."""
    count, wide = min(count, len(gallery)), gallery.double()
    parts = queries.double().split(max(1, _CHUNK_ENTRIES // len(gallery)))
    found = [torch.cdist(part, wide).topk(count, largest=False) for part in parts]
    return torch.cat([one.values for one in found]), torch.cat([one.indices for one in found])
