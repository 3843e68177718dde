"""A trained model at work: embedding a data set, and searching it."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import ImageOps
from torch import Tensor

from quotorch._errors import UserError
from quotorch.training import storage
from quotorch.training.data import Samples
from quotorch.training.features import features_of
from quotorch.training.images import open_image
from quotorch.training.machine import Machine
from quotorch.training.model import Embedder

_CHUNK_ENTRIES = 2**23
MOST_PICTURED = 200


@torch.no_grad()
def embed_samples(model: Embedder, samples: Samples, machine: Machine) -> Tensor:
    """On the CPU. The backbone's features come from the cache where they can."""
    features, width = samples.features, model.architecture.features
    if model.backbone is not None:
        if features is not None:
            raise UserError("this run embeds images: give a folder, a .csv or an image, not an .npz")
        model.backbone.precision = machine.precision
        features = features_of(model.backbone, samples.names, machine)
    elif features is None or features.shape[1] != width:
        raise UserError(f"this run was trained on features: give an .npz whose features are {width} wide")
    return torch.cat([model.head(part.to(machine.device)).cpu() for part in features.split(8192)])


def nearest(queries: Tensor, gallery: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each query's distances to its nearest rows, and those rows."""
    count, wide = min(count, len(gallery)), gallery.double()
    parts = queries.double().split(max(1, _CHUNK_ENTRIES // len(gallery)))
    found = [torch.cdist(part, wide).topk(count, largest=False) for part in parts]
    return torch.cat([one.values for one in found]), torch.cat([one.indices for one in found])


def save_picture(rows: Sequence[Sequence[tuple[str, str]]], path: Path) -> None:
    """A grid of (image path, caption)."""
    figure = Figure(figsize=(1.8 * len(rows[0]), 2.2 * len(rows)), layout="constrained")
    for row, panels in zip(rows, figure.subplots(len(rows), len(rows[0]), squeeze=False), strict=True):
        for (image, caption), axes in zip(row, panels, strict=True):
            axes.imshow(ImageOps.pad(open_image(image, least=360), (180, 180), color="white"))
            axes.set_title(caption.encode(errors="replace").decode(), fontsize=8, parse_math=False)
            axes.set_axis_off()
    with storage.replacing(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=100)
