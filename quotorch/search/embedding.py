"""Embedding a whole data set with a trained model."""

import torch
from torch import Tensor

from quotorch._errors import UserError
from quotorch._machine import Machine
from quotorch.data import Samples
from quotorch.models.embedder import Embedder
from quotorch.models.features import features_of


@torch.no_grad()
def embed_samples(model: Embedder, samples: Samples, machine: Machine) -> Tensor:
    """The embeddings, on the CPU. The backbone's features come from the cache where they can."""
    features, width = samples.features, model.architecture.features
    if model.backbone is not None:
        if samples.kind != "images":
            raise UserError("this run embeds images: give a folder, a .csv or an image, not an .npz or text")
        model.backbone.precision = machine.precision
        features = features_of(model.backbone, samples.names, machine)
    elif model.text is not None and samples.kind == "text":
        features = model.text.features(samples.names, machine.device, progress=machine.progress)
    elif model.text is not None:
        raise UserError(
            "this run embeds text: give a table with a column of it, and name that with --text-column"
        )
    elif features is None or features.shape[1] != width:
        raise UserError(
            f"this run was trained on features: give an .npz, an .npy or a table with {width} a row"
        )
    return torch.cat([model.head(part.to(machine.device)).cpu() for part in features.split(8192)])
