"""Checks of moving: the retraction, the transport, and a long walk."""

import contextlib
import math
from dataclasses import replace

import torch
from torch import Tensor

from quotorch.verify._check import SLOPE_TOLERANCE, FaultError, Measure, SkipError, slope_measure, worst
from quotorch.verify._probe import MissingError, Probe, checked, dot, gap, noise_like, pairings, size
from quotorch.verify._slope import rounding_noise, taylor_curve
from quotorch.verify._tangent import tangents


def retraction_membership(probe: Probe, x: Tensor) -> Measure:
    return probe.off_manifold(probe.call("retr", x, probe.step(x)))


def retraction_at_zero(probe: Probe, x: Tensor) -> Measure:
    return Measure(gap(probe.call("retr", x, torch.zeros_like(x)), x))


def retraction_order(probe: Probe, x: Tensor, *, order: int) -> Measure:
    """Retr(tu) = x + tu + O(t²). At second order the error's tangent part is O(t³)."""
    if order == 2:
        us = tangents(probe, x)
        if gap(pairings(probe.metric(x), us, us), pairings(dot, us, us)) > probe.tolerance:
            raise SkipError("this test holds only where the metric is the dot product")
    u, scale = probe.step(x), size(x) or 1.0

    def error(t: float) -> float:
        defect = probe.call("retr", x, t * u) - x - t * u
        return size(defect if order == 1 else probe.call("proju", x, defect)) / scale

    eps, length = torch.finfo(x.dtype).eps, size(u) / scale
    # Cap the noise, or a jump in the retraction would be taken for noise.
    noise = min(max(rounding_noise(error, eps / length), eps), probe.tolerance / 20)
    slack = 10 * probe.tolerance * length
    found = slope_measure(taylor_curve(error, expected=order + 1, noise=noise, slack=slack))
    if order == 1 and found.residual > SLOPE_TOLERANCE:
        t = eps ** (1 / 3)
        velocity = (probe.call("retr", x, t * u) - probe.call("retr", x, -t * u)) / (2 * t)
        factor = dot(velocity, u) / dot(u, u)
        fault = (
            f"goes {factor:.2g} times as far as"
            if gap(velocity, factor * u) < 0.05
            else f"starts {gap(velocity, u):.0%} off"
        )
        return replace(found, note=f"`retr` {fault} its vector ({found.note})")
    return found


def geodesics(probe: Probe, x: Tensor) -> Measure:
    """Those of `expmap`, `logmap` and `dist` that exist, against `retr`, `inner` and each other."""
    u, t, found = probe.step(x), torch.finfo(x.dtype).eps ** (1 / 3), []
    length, y = math.sqrt(abs(probe.inner(x, u, u))), probe.call("retr", x, u)

    def compare(defect: float, words: str, allowed: float = 100 * probe.tolerance) -> None:
        found.append(Measure(defect / allowed, f"{words}, by {defect:.1e}" * (defect > allowed), 1.0))

    def distance(y: Tensor) -> float:
        return size(torch.as_tensor(probe.attempt("dist", x, y)))

    near, roughly = probe.call("retr", x, t * u), 100 * t
    with contextlib.suppress(MissingError):
        y = probe.call("expmap", x, u)
        compare(probe.off_manifold(y).residual, "`expmap` leaves the manifold", probe.tolerance)
        compare(
            size(probe.call("expmap", x, t * u) - near) / (t * size(u)),
            "`expmap` starts off its vector",
            roughly,
        )
    # Some libraries' `expmap` is only a retraction. Then only short steps can be compared.
    is_geodesic = bool(found) and gap(y, probe.call("retr", x, u)) > probe.tolerance
    with contextlib.suppress(MissingError):
        compare(
            gap(5 * probe.call("logmap", x, probe.call("retr", x, u / 5)), u),
            "`logmap` does not undo a short step",
            0.15,
        )
        back = probe.call("logmap", x, y)
        if is_geodesic:
            compare(gap(back, u), "`logmap` does not undo `expmap`")
        length, is_geodesic = math.sqrt(abs(probe.inner(x, back, back))), True
    with contextlib.suppress(MissingError):
        short = distance(probe.call("retr", x, u / 5)) * 5 / math.sqrt(abs(probe.inner(x, u, u)))
        compare(abs(short - 1), "`dist` differs from a short step's length", 0.15)
        if is_geodesic:
            compare(abs(distance(y) / length - 1), "`dist` differs from the geodesic's length")
    if not found:
        raise SkipError("no `expmap`, `logmap` or `dist`")
    return next((one for one in found if not one.residual <= 1), worst(found))  # later ones rest on earlier


def _transports(probe: Probe, x: Tensor, u: Tensor, v: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each transport method that the manifold has: the end of the step `u`, and `v` carried there."""
    y, found = probe.call("retr", x, u), []
    with contextlib.suppress(MissingError):
        found.append((y, probe.call("transp", x, y, v)))
    with contextlib.suppress(MissingError):
        found.append((y, probe.call("transp_follow_retr", x, u, v)))
    with contextlib.suppress(MissingError):
        end, moved = (checked("retr_transp", one, x) for one in probe.attempt("retr_transp", x, u, v))
        if gap(end, y) > probe.tolerance:
            raise FaultError(f"`retr_transp` and `retr` end {gap(end, y):.1e} apart")
        found.append((end, moved))
    if not found:
        raise SkipError("the manifold has no transport")
    return found


def transport_tangency(probe: Probe, x: Tensor) -> Measure:
    # Curvature turns a vector most when it has a part along the step.
    u = probe.step(x)
    v = u / size(u) + probe.tangent(x) / 2
    return worst(probe.off_tangent(y, moved) for y, moved in _transports(probe, x, u, v))


def transport_at_zero(probe: Probe, x: Tensor) -> Measure:
    v = probe.tangent(x)
    return Measure(max(gap(moved, v) for _, moved in _transports(probe, x, torch.zeros_like(x), v)))


def transport_continuity(probe: Probe, x: Tensor) -> Measure:
    """Transport must near the identity gradually as the step shrinks, not by a special case for y ≈ x."""
    u, v = probe.step(x), probe.tangent(x)
    t, previous = 1.0, 0.0
    while True:
        error = max(gap(moved, v) for _, moved in _transports(probe, x, t * u, v))
        if previous > 100 * error:  # a third of the step leaves a third of the error, or a ninth
            return Measure(previous, f"the transport jumps at a step of {3 * t * size(u):.1e}")
        if error <= probe.tolerance or t < 10 * torch.finfo(x.dtype).eps:
            return Measure(error, f"at a step of {t * size(u):.1e}")
        t, previous = t / 3, error


def transport_linearity(probe: Probe, x: Tensor) -> Measure:
    u, v, w = probe.step(x), probe.tangent(x), probe.tangent(x)
    routes = zip(*(_transports(probe, x, u, one) for one in (v, w, v - 3 * w)), strict=True)
    return Measure(max(gap(a - 3 * b, both) for (_, a), (_, b), (_, both) in routes))


def drift(probe: Probe, start: Tensor, *, steps: int) -> Measure:
    """The distance from the manifold after a walk that only `retr` keeps on it."""
    x, length = start, size(probe.step(start)) / 5
    for index in range(1, steps + 1):
        # The pull to the start keeps a walk on an open manifold away from its edge.
        u = probe.call("proju", x, length * noise_like(x) + (start - x) / 20)
        y = probe.call("retr", x, u)
        if size(y - x) > 3 * max(size(u), length):
            raise FaultError(f"`retr` jumps by {size(y - x):.1e} at step {index}, of length {size(u):.1e}")
        x = y
    found = probe.off_manifold(x)
    return Measure(found.residual, f"after {steps:,} steps" + (f": {found.note}" if found.note else ""))
