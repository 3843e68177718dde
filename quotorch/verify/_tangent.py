"""Checks within one tangent space: the metric, the projection and the gradient."""

import math

import torch
from torch import Tensor

from quotorch.verify._check import Measure, worst
from quotorch.verify._probe import Probe, dot, gap, noise_like, pairings, size

_VECTORS = 3
_KRYLOV_STEPS = 8


def tangents(probe: Probe, x: Tensor) -> list[Tensor]:
    return [probe.tangent(x) for _ in range(_VECTORS)]


def tangency(probe: Probe, x: Tensor) -> Measure:
    found = probe.off_tangent(x, probe.call("proju", x, noise_like(x)))
    note = f"`proju` leaves a vector {found.residual:.1e} off the tangent space"
    return Measure(found.residual, note if found.residual > probe.tolerance else found.note)


def metric_symmetry(probe: Probe, x: Tensor) -> Measure:
    """g(u, v) = g(v, u), and `inner(x, u)` means g(u, u)."""
    us = tangents(probe, x)
    gram = pairings(probe.metric(x), us, us)
    squares = gram.new_tensor([probe.inner(x, u) for u in us])
    return Measure(max(gap(gram, gram.T), gap(gram.diagonal(), squares)))


def metric_positivity(probe: Probe, x: Tensor) -> Measure:
    """The metric's condition number on a Krylov space, which finds even one bad direction among many."""
    basis = [probe.tangent(x)]
    while len(basis) < _KRYLOV_STEPS:
        u = _lowered(probe, x, basis[-1]) + noise_like(x) / 20
        for _ in range(2):
            u = probe.call("proju", x, u)
            for known in basis:
                u = u - dot(u, known) * known
        if size(u) < 1e-4:  # the basis spans the tangent space
            break
        basis.append(u / size(u))
    gram = pairings(probe.metric(x), basis, basis)
    least, most = torch.linalg.eigvalsh((gram + gram.T) / 2)[[0, -1]].tolist()
    limit = 0.1 / torch.finfo(x.dtype).eps
    if least <= 0:
        return Measure(math.inf, f"g(u, u) = {least:.1e} for a unit vector", limit)
    return Measure(most / least, "condition number", limit)


def _lowered(probe: Probe, x: Tensor, u: Tensor) -> Tensor:
    """The direction of g(u, ·) in the ambient space; `u` itself if autograd cannot tell."""
    with torch.enable_grad():
        v = u.clone().requires_grad_()
        try:
            (covector,) = torch.autograd.grad(probe.manifold.inner(x.clone(), u.clone(), v).sum(), v)
        except (RuntimeError, TypeError):
            return u
    return covector / size(covector) if 0 < size(covector) < math.inf else u


def projection_idempotence(probe: Probe, x: Tensor) -> Measure:
    once = [probe.call("proju", x, noise_like(x)) for _ in range(_VECTORS)]
    moved = max(size(probe.call("proju", x, u) - u) for u in once)
    return Measure(moved, f"`proju` moves its own result by {moved:.1e}" * (moved > probe.tolerance))


def projection_self_adjointness(probe: Probe, x: Tensor) -> Measure:
    """Check g(Pu, v) = g(u, Pv).

    A metric need not be defined off the tangent space, so the same identity in the dot product passes too.
    """
    us = [u + noise_like(x) / 2 for u in tangents(probe, x)]
    projected = [probe.call("proju", x, u) for u in us]
    in_metric = gap(pairings(probe.metric(x), projected, us), pairings(probe.metric(x), us, projected))
    ambient = gap(pairings(dot, projected, us), pairings(dot, us, projected))
    if ambient <= probe.tolerance < in_metric:
        return Measure(ambient, "in the dot product, not in the metric")
    return Measure(in_metric)


def gradient_consistency(probe: Probe, x: Tensor) -> Measure:
    """grad f is the tangent vector with g(grad f, u) = ⟨∇f, u⟩ for every tangent u."""
    us = tangents(probe, x)
    euclidean = [u + noise_like(x) / 2 for u in us]
    riemannian = [probe.call("egrad2rgrad", x, one) for one in euclidean]
    found, wanted = pairings(probe.metric(x), riemannian, us), pairings(dot, euclidean, us)
    defect, factor = gap(found, wanted), dot(found, wanted) / dot(wanted, wanted)
    is_multiple = gap(found, factor * wanted) <= probe.tolerance
    fault = f"is {factor:.3g} times" if is_multiple else f"differs by {defect:.1e} from"
    note = f"`egrad2rgrad` {fault} the gradient under `inner`" * (defect > probe.tolerance)
    return worst([Measure(defect, note), probe.off_tangent(x, riemannian[0] / (size(riemannian[0]) or 1.0))])
