"""Compares the rank of `proju` with the manifold's dimension, which is found without `proju`.

`projx` maps the ambient space onto the manifold, so the rank of its derivative is the manifold's dimension.
For a quotient, the dimension of an orbit is subtracted. At a small point, both ranks are counted. At a large
one, power iteration searches for a direction that only one of the two maps keeps.
"""

import math
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quotorch._torch.precision import widest
from quotorch.verify._check import Measure, UndecidedError
from quotorch.verify._group import Action, Layout, orbit_direction
from quotorch.verify._probe import Probe, dot, noise_like, size

# Up to this many entries, build the Jacobians. That takes a call for each entry, and a decomposition of cubic
# cost.
_MOST_DENSE = 1024
# Up to this many entries, compute the trace exactly. That takes a call for each entry too, but no matrix.
_MOST_TRACED = 8192
_TRACE_SAMPLES = 256
_MOST_ORBIT_ENTRIES = 2**24
_POWER_STEPS = 5

Linear = Callable[[Tensor], Tensor]


def projection_rank(
    probe: Probe, x: Tensor, *, action: Action | None, layout: Layout, dimension: int | None
) -> Measure:
    """Check the rank at the first point of a batch. A complex entry counts as two real ones."""
    ndim = probe.manifold.ndim
    entries = x.numel() if ndim is None else math.prod(x.shape[x.dim() - ndim :])
    if dimension is None and action is None and layout.is_quotient:
        # `proj_vertical` cannot tell the dimension: it may be defined as u − proju(u), and then agrees with
        # any `proju`.
        raise UndecidedError("the dimension of the orbits is unknown: give group= or dimension=")
    entries *= 2 if x.is_complex() else 1
    h = (size(_numbers(x)[:entries]) or 1.0) * torch.finfo(x.dtype).eps ** 0.4

    def velocity(u: Tensor) -> Tensor:
        return (probe.call("projx", x + h * u) - probe.call("projx", x - h * u)) / (2 * h)

    project = partial(probe.call, "proju", x)
    if entries > _MOST_DENSE:
        return _without_jacobians(project, velocity, x, entries, action, layout, dimension)
    # A projection's singular values are 0, or 1 and more.
    rank, advice = _rank(_jacobian(project, x, entries), 0.02), ""
    if dimension is None:
        orbits = 0 if action is None else len(_orbit_basis(x, entries, action))
        dimension = _rank(_jacobian(velocity, x, entries), 0.2) - orbits
        if rank < dimension and action is None:
            advice = " by `projx`: if this is a quotient, give group= or dimension="
    return Measure(abs(rank - dimension), f"rank {rank} for dimension {dimension}{advice}", 0)


def _without_jacobians(
    project: Linear,
    velocity: Linear,
    x: Tensor,
    entries: int,
    action: Action | None,
    layout: Layout,
    dimension: int | None,
) -> Measure:
    start = _padded(_numbers(noise_like(x))[:entries], x)
    once = project(start)
    if size(project(once) - once) > 0.01 * size(start):
        raise UndecidedError("`proju` is no projection, so its rank is unknown at this size")
    if dimension is not None:
        rank, margin = _trace(project, x, entries)
        note = f"rank {rank}{f' ± {margin}' if margin else ''} for dimension {dimension}"
        if not margin or abs(rank - dimension) > margin:
            return Measure(abs(rank - dimension), note, margin)
    across = _across_orbits(x, entries, action, layout)
    lost = _escape(start, velocity, lambda u: across(u - project(u)))
    added = _escape(start, project, lambda u: u - velocity(u))
    note = "`proju` keeps the directions that `projx` keeps"
    if added > 0.3:
        note = "`proju` keeps a direction that `projx` removes"
    elif lost > 0.3:
        note = "`proju` removes a direction that `projx` keeps"
        if action is None:
            note += ": if this is a quotient, give group="
            if dimension is not None:
                raise UndecidedError(note)
    return Measure(max(lost, added), note, 0.3)


def _escape(u: Tensor, keep: Linear, defect: Linear) -> float:
    """Search the unit vectors that `keep` keeps for the largest `defect`. The result is about 1 or about 0.

    A random vector has only a little of any one direction, so power iteration enlarges that part.
    """
    most = 0.0
    for _ in range(_POWER_STEPS):
        for _ in range(2):  # the second pass shows whether the first left only rounding
            u = keep(u / (size(u) or 1.0))
        if size(u) < 0.5:
            break
        u = defect(u / size(u))
        most = max(most, size(u))
    return most


def _trace(project: Linear, x: Tensor, entries: int) -> tuple[int, int]:
    """A projection's rank, which is its trace, and the margin of error.

    The margin is 0 for an exact trace, and six standard errors for Hutchinson's estimate.
    """
    if entries <= _MOST_TRACED:
        return round(sum(float(_numbers(project(_unit(x, index)))[index]) for index in range(entries))), 0
    signs = (_padded(_numbers(noise_like(x))[:entries].sign(), x) for _ in range(_TRACE_SAMPLES))
    samples = [dot(u, project(u)) for u in signs]
    return round(statistics.mean(samples)), math.ceil(6 * statistics.stdev(samples) / _TRACE_SAMPLES**0.5)


def _across_orbits(x: Tensor, entries: int, action: Action | None, layout: Layout) -> Linear:
    """The map that removes a vector's part along the group's orbit."""
    if action is None:
        return lambda u: u
    if action == layout.rotate:
        return lambda u: u - layout.along_orbit(x, u)
    basis = _orbit_basis(x, entries, action).to(x.real)
    return lambda u: u - _padded(basis @ _numbers(u)[:entries] @ basis, x)


def _orbit_basis(x: Tensor, entries: int, action: Action) -> Tensor:
    """Orthonormal rows that span the vertical space."""
    rows: list[Tensor] = []
    basis = x[None][:0]
    while len(rows) < len(basis) + 4:  # until more directions add nothing
        if len(basis) * entries > _MOST_ORBIT_ENTRIES:
            raise UndecidedError("the group's orbits are too large to span: check a smaller shape")
        rows += [_numbers(orbit_direction(action, x))[:entries] for _ in range(max(4, len(rows) // 2))]
        _, singular, basis = torch.linalg.svd(widest(torch.stack(rows).cpu()), full_matrices=False)
        basis = basis[singular > size(x) * torch.finfo(rows[0].dtype).eps ** 0.5]
    return basis


def _numbers(u: Tensor) -> Tensor:
    return (torch.view_as_real(u.resolve_conj()) if u.is_complex() else u).flatten()


def _padded(first: Tensor, x: Tensor) -> Tensor:
    """A vector at the first point of the batch, with zeros at the others."""
    u = x.new_zeros(x.shape)
    _numbers(u)[: len(first)] = first
    return u


def _unit(x: Tensor, index: int) -> Tensor:
    unit = x.new_zeros(x.shape)
    _numbers(unit)[index] = 1
    return unit


def _jacobian(linear: Linear, x: Tensor, entries: int) -> Tensor:
    return torch.stack([_numbers(linear(_unit(x, index)))[:entries].clone() for index in range(entries)])


def _rank(matrix: Tensor, threshold: float) -> int:
    return int((torch.linalg.svdvals(widest(matrix.cpu())) > threshold).sum())
