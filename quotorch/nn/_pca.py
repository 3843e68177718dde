"""The principal directions of data, from which a layer can start."""

import numpy as np
import torch
from torch import Tensor

from quotorch._torch.precision import no_autocast, off_mps, widest


def principal_directions(data: Tensor | np.ndarray, width: int, count: int) -> Tensor:
    """The `count` directions of largest variance of (samples, width) data, as orthonormal rows."""
    data = (
        data if isinstance(data, Tensor) else torch.from_numpy(np.require(data, requirements=["C", "W"]))
    ).detach()
    if data.dim() != 2 or data.shape[1] != width:
        raise ValueError(
            f"data has shape {tuple(data.shape)}: give the layer's inputs, as (samples, {width})"
        )
    if count > width:
        raise ValueError(f"{width} features have no {count} principal directions: use a layer that narrows")
    if len(data) < max(count, 2):
        raise ValueError(f"{len(data)} samples have no {count} principal directions: give more samples")
    device, data = data.device, off_mps(data)
    chunks = data.split(4096)
    mean = torch.stack([widest(chunk).sum(0) for chunk in chunks]).sum(0) / len(data)
    if not mean.isfinite().all():
        raise ValueError("data holds NaN or infinity: remove those samples")
    with no_autocast(data.device):
        if len(data) < width:
            directions = torch.linalg.svd(widest(data) - mean, full_matrices=False).Vh[:count]
        else:
            scatter = mean.new_zeros(width, width)
            for chunk in chunks:
                deviations = widest(chunk) - mean
                scatter.addmm_(deviations.T, deviations)
            directions = torch.linalg.eigh(scatter).eigenvectors.T.flip(0)[:count]
    # LAPACK's signs are arbitrary: make each direction's largest entry positive.
    directions = directions * directions.gather(1, directions.abs().argmax(1, keepdim=True)).sign()
    return directions.float().to(device) if device.type == "mps" else directions
