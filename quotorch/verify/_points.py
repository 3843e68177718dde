"""The points at which a manifold is checked."""

import contextlib

import torch
from torch import Tensor

from quotorch.verify._check import FaultError, Measure, SkipError, worst
from quotorch.verify._probe import MissingError, Probe, checked, gap, noise_like, size


def first_point(probe: Probe, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """From `random`, or else `projx` of noise."""
    noise = torch.randn(shape, dtype=dtype, device=device)
    try:
        point = probe.attempt("random", *shape, dtype=dtype, device=noise.device)
    except MissingError:
        if (probe.manifold.ndim or 0) < 2:
            return probe.call("projx", noise / (2 * size(noise)))  # well inside a unit ball
        # A square Gaussian matrix is ill-conditioned, and the checks would measure that instead.
        identity = torch.eye(*shape[-2:], dtype=dtype, device=device)
        return probe.call("projx", identity + noise / (6 * max(shape[-2:]) ** 0.5))
    return checked("random", point, noise)


def points_around(probe: Probe, x: Tensor) -> list[Tensor]:
    """The points to check at: `x`, a point one step away, and its negative, if those are on the manifold.

    A drawn point is special, and can hide a fault. At an orthonormal point, all of a quotient's metrics
    agree. At a point that came from a QR, a retraction that forgets to fix the QR's signs looks right. The
    other two points are not special in these ways.
    """
    points = [x]
    with contextlib.suppress(FaultError, SkipError):  # a faulty method is reported by its own check
        y = probe.call("retr", x, probe.step(x))
        if probe.off_manifold(y).residual <= probe.tolerance:
            points.append(y)
    with contextlib.suppress(FaultError):
        if _has_negative(probe, points[-1]):
            points.append(-points[-1])
    return points


def _has_negative(probe: Probe, x: Tensor) -> bool:
    if probe.off_manifold(-x).residual <= probe.tolerance:
        return True

    def accepts(y: Tensor) -> bool:
        return probe.attempt("check_point_on_manifold", y, atol=probe.tolerance, rtol=probe.tolerance)

    # A `projx` that forgets to fix the QR's signs sends −x to x. In that case, trust the manifold's own test,
    # unless it accepts everything.
    return gap(probe.call("projx", -x), x) <= probe.tolerance and accepts(-x) and not accepts(-2 * x)


def membership(probe: Probe, x: Tensor) -> Measure:
    """The point is on the manifold, and `projx` brings a disturbed one back."""
    disturbed = x + noise_like(x) * (size(x) or 1.0) / 100
    return worst([probe.off_manifold(x), probe.off_manifold(probe.call("projx", disturbed))])
