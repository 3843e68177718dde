"""Embedding a whole data set with a trained model."""

import torch
from torch import Tensor

from quotorch._torch.machine import Machine
from quotorch._util.errors import UserError
from quotorch._util.progress import Bar
from quotorch.data import Samples
from quotorch.data.images import check_images
from quotorch.models.embedder import Embedder
from quotorch.models.features import features_of

_ROWS_AT_ONCE = 8192


@torch.no_grad()
def features_for(model: Embedder, samples: Samples, machine: Machine, *, cached: bool) -> Tensor:
    """What the model's head takes."""
    features, width = samples.features, model.architecture.features
    if model.backbone is not None:
        if samples.kind != "images":
            raise UserError("this run embeds images: give a folder, a .csv or an image, not an .npz or text")
        if not cached:
            check_images(samples.names, progress=machine.progress)
        return features_of(model.backbone, samples.names, machine, cache=cached)
    if model.text is not None and samples.kind == "text":
        return model.text.features(samples.names, machine.device, progress=machine.progress, cached=cached)
    if model.text is not None:
        raise UserError(
            "this run embeds text: give a table with a column of it, and name that with --text-column"
        )
    if features is None or features.shape[1] != width:
        raise UserError(
            f"this run was trained on features: give an .npz, an .npy or a table with {width} a row"
        )
    return features


@torch.no_grad()
def embed_features(model: Embedder, features: Tensor, machine: Machine) -> Tensor:
    embeddings = torch.empty(len(features), model.architecture.dim)
    with Bar(total=len(features), desc="embedding", unit="row", disable=not machine.progress, delay=1) as bar:
        for target, part in zip(embeddings.split(_ROWS_AT_ONCE), features.split(_ROWS_AT_ONCE), strict=True):
            target.copy_(model.head(part.to(machine.device)))
            bar.update(len(part))
    return embeddings
