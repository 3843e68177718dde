"""Checks of a quotient: the group changes nothing, and horizontal vectors are orthogonal to its orbits."""

import contextlib
import math

from torch import Tensor

from quotorch.verify._check import Measure, SkipError, worst
from quotorch.verify._group import Action, Layout, orbit_direction, random_element
from quotorch.verify._probe import MissingError, Probe, gap, noise_like, pairings, size
from quotorch.verify._tangent import tangents


def group_invariance(probe: Probe, x: Tensor, *, action: Action | None, layout: Layout) -> Measure:
    """Each method gives the same answer from another representative of the point."""
    if action is None:
        raise SkipError(_why_no_group(layout))
    element = random_element(action)

    def act(*tensors: Tensor) -> list[Tensor]:
        return [element(one, 1.0) for one in tensors]

    def defect(method: str, *args: Tensor) -> float:
        expected, found = act(probe.call(method, *args))[0], probe.call(method, *act(*args))
        if method == "retr" and action == layout.rotate:  # any representative of the end will do
            found = layout.align(found, expected)
        return gap(found, expected)

    us, step = tangents(probe, x), probe.step(x)
    ambient = us[0] + noise_like(x) / 2
    other, *turned = act(x, *us)
    defects = {
        "inner": gap(pairings(probe.metric(x), us, us), pairings(probe.metric(other), turned, turned)),
        "proju": defect("proju", x, ambient),
        "retr": defect("retr", x, step),
    }
    if abs(size(turned[0]) - 1) <= probe.tolerance:  # only then does a Euclidean gradient move as a vector
        defects["egrad2rgrad"] = defect("egrad2rgrad", x, ambient)
    with contextlib.suppress(MissingError):
        defects["transp"] = defect("transp", x, probe.call("retr", x, step), us[1])
    varying = ", ".join(f"`{name}`" for name, value in defects.items() if value > probe.tolerance)
    return Measure(max(defects.values()), varying and f"the representative matters to {varying}")


def horizontal_vertical(probe: Probe, x: Tensor, *, action: Action | None, layout: Layout) -> Measure:
    """The cosine of their angle in the metric; and `proju` removes what `proj_vertical` keeps."""
    if action is None and not layout.is_quotient:
        raise SkipError(_why_no_group(layout))
    verticals = [] if action is None else [orbit_direction(action, x).to(x.dtype) for _ in range(2)]
    if layout.is_quotient:
        verticals.append(layout.proj_vertical(x, noise_like(x) * size(x)))
    verticals = [v / size(v) for v in verticals if size(v) > 1e-3 * size(x) / math.sqrt(x.numel())]
    if not verticals:
        raise SkipError("the group is discrete here, so no vector is vertical")
    us, found = tangents(probe, x), []
    for v in verticals:
        for u in us:
            lengths = math.sqrt(abs(probe.inner(x, u, u) * probe.inner(x, v, v)))
            found.append(Measure(abs(probe.inner(x, u, v)) / (lengths or 1.0)))
        found.append(Measure(size(probe.call("proju", x, v))))
        if layout.is_quotient:
            found.append(Measure(gap(layout.proj_vertical(x, v), v)))
    return worst(found)


def _why_no_group(layout: Layout) -> str:
    return "no group is given" if layout.is_quotient else "not a quotient: no `proj_vertical`, no group"
