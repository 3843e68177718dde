"""The projection's rank, against a dimension that owes nothing to the projection.

`projx` maps the ambient space onto the manifold, so its derivative's rank is the manifold's
dimension. A quotient's is less by that of an orbit.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from quotorch._precision import widest
from quotorch.verify._check import FaultError, Measure, SkipError
from quotorch.verify._group import Action, Layout, orbit_direction
from quotorch.verify._probe import Probe, noise_like, size

# The Jacobians are dense: a call for each entry of a point, and a cubic decomposition.
_MOST_ENTRIES = 1024


def projection_rank(
    probe: Probe, x: Tensor, *, action: Action | None, layout: Layout, dimension: int | None
) -> Measure:
    """At the first point of a batch."""
    ndim = probe.manifold.ndim
    entries = x.numel() if ndim is None else math.prod(x.shape[x.dim() - ndim :])
    if entries > _MOST_ENTRIES:
        if not size(probe.call("proju", x, noise_like(x))):
            raise FaultError("`proju` gives zero")
        raise SkipError(f"a point has {entries:,} entries: check a shape with at most {_MOST_ENTRIES:,} too")
    # A projection's singular values are 0, or 1 and more.
    rank = _rank(_jacobian(lambda u: probe.call("proju", x, u), x, entries), 0.02)
    note = f"rank {rank} for dimension {dimension}"
    if dimension is None:
        h = (size(x.flatten()[:entries]) or 1.0) * torch.finfo(x.dtype).eps ** 0.4

        def velocity(u: Tensor) -> Tensor:
            return (probe.call("projx", x + h * u) - probe.call("projx", x - h * u)) / (2 * h)

        dimension = _rank(_jacobian(velocity, x, entries), 0.2) - _orbit_dimension(x, entries, action, layout)
        note = f"rank {rank} for dimension {dimension}"
        if rank < dimension and action is None:
            note += " by `projx`: if this is a quotient, give group= or dimension="
    return Measure(abs(rank - dimension), note, 0)


def _orbit_dimension(x: Tensor, entries: int, action: Action | None, layout: Layout) -> int:
    if action is None:
        if not layout.is_quotient:
            return 0
        # `proj_vertical` may well be u − proju(u), and so would excuse any `proju`.
        raise SkipError("the dimension of the orbits is unknown: give group= or dimension=")
    rows: list[Tensor] = []
    rank = 0
    while len(rows) < rank + 4:  # until more directions add nothing
        rows += [orbit_direction(action, x).flatten()[:entries] for _ in range(max(4, len(rows) // 2))]
        rank = _rank(torch.stack(rows), size(x) * torch.finfo(rows[0].dtype).eps ** 0.5)
    return rank


def _jacobian(linear: Callable[[Tensor], Tensor], x: Tensor, entries: int) -> Tensor:
    rows = []
    for index in range(entries):
        unit = x.new_zeros(x.numel())
        unit[index] = 1
        rows.append(linear(unit.view(x.shape)).flatten()[:entries].clone())
    return torch.stack(rows)


def _rank(matrix: Tensor, threshold: float) -> int:
    return int((torch.linalg.svdvals(widest(matrix.cpu())) > threshold).sum())
