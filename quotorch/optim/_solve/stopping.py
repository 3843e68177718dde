"""Notices that a solver has stopped making progress, finds the cause, and puts it into words."""

import torch

from quotorch.optim._solve.problem import Iterate
from quotorch.optim._solve.scalars import norm, norms_of

_REASONS = {
    "converged": "Converged: {why}.",
    "infeasible": (
        "Not converged: the constraints are violated by {violation:.2g}, and no step from here lowers that. "
        "They may contradict each other or, if they are not linear, need another start."
    ),
    "iterations": "{short} The limit on iterations was reached: raise max_iterations.",
    "callback": "{short} The callback asked to stop.",
    "precision": "{short} Rounding hides any progress, so {dtype} can go no further{widen}.",
    "unbounded": "{short} The cost seems to have no lower bound: check its sign, or add a constraint.",
    "non-finite": (
        "{short} Every further step makes the cost or its gradient non-finite: its minimum may lie at the "
        "edge of where it is defined."
    ),
    "noisy": (
        "{short} The cost gives different values at the same point: turn off dropout with `model.eval()`, "
        "and use the same data in every call."
    ),
    "stalled": (
        "{short} No step lowers the cost: it may have a kink or a jump here, or a wrong gradient, which "
        "`quotorch.verify.check_gradient` finds."
    ),
}


class Progress:
    """Counts the steps since the cost or the gradient's norm last fell clearly below its best so far."""

    def __init__(self, start: Iterate) -> None:
        self.value, self.gradient_norm = start.value, start.gradient_norm
        self.idle = self.steps = 0

    def is_exhausted(self, at: Iterate, patience: int) -> bool:
        self.idle, self.steps = self.idle + 1, self.steps + 1
        patience = max(patience, self.steps // 5)  # in a long run, progress comes less often too
        if at.gradient_norm < 0.9 * self.gradient_norm:
            self.gradient_norm, self.value, self.idle = at.gradient_norm, min(self.value, at.value), 0
        elif self.idle >= patience and at.value < self.value - at.rounding:
            self.value, self.idle = at.value, 0
        return self.idle >= patience


class Movement:
    """Tells when the parameters have come to rest, by a rule that has no units.

    Each must have moved by at most τ·max(‖x‖, τ·the largest ‖x‖ so far) over the last tenth of the steps, and
    over three at least. The second term lets a parameter come to rest at zero.
    """

    def __init__(self, start: Iterate, share: float) -> None:
        self.share, self.steps, self.largest = share, 0, [0.0] * len(start.points)
        self.restart(start)

    def restart(self, at: Iterate, sizes: list[float] | None = None) -> None:
        self.anchors, self.since, self.sizes = at.points, self.steps, sizes or norms_of(at.points)
        self.largest = list(map(max, self.largest, self.sizes))

    def has_ended(self, at: Iterate) -> bool:
        self.steps += 1
        if self.steps % 3:  # a look at every step would cost a tenth of a small one
            return False
        count, lengths = len(at.points), norms_of([*map(torch.sub, at.points, self.anchors), *at.points])
        for moved, size, largest in zip(lengths[:count], self.sizes, self.largest, strict=True):
            if moved > self.share * max(size, self.share * largest):
                self.restart(at, lengths[count:])
                return False
        return self.steps - self.since >= max(3, self.steps / 10)


def diagnose(at: Iterate, *, met_non_finite: bool) -> str:
    """The status of a solver that cannot go on from `at`."""
    problem = at.problem
    if abs(problem.call(at.points).item() - at.value) > at.noise:
        return "noisy"
    if at.gradient_rounding > 0.25:
        return "precision"
    direction = at.steepest_descent()
    length = problem.eps ** (1 / 3) * (at.size or 1.0) / (norm(direction) or 1.0)
    far, near = at.step(direction, length), at.step(direction, length / 8)
    if far is None or near is None:
        return "non-finite"
    # Past a smooth minimum the gradient is far larger, and grows with the distance. At a kink it jumps.
    more, less = (norm(one.differential - at.differential) for one in (far, near))
    if more > 4 * max(norm(at.differential), less) or -length * at.slope(direction) < at.rounding:
        return "precision"
    return "non-finite" if met_non_finite else "stalled"


def reason_for(status: str, at: Iterate, tolerance: float | None, violation: float) -> str:
    gradient, limits = f"the gradient's norm is {at.gradient_norm:.2g}", torch.finfo(at.problem.narrowest)
    wider = "" if limits.bits == 64 else ", or use float64"
    if tolerance is None:
        why, short = f"the parameters have come to rest, and {gradient}", gradient
        widen = (
            f", though the point may be far from a minimum: smooth any kink, centre and scale the data{wider}"
        )
    else:
        why, short = (f"{gradient}, {side} the tolerance of {tolerance:g}" for side in ("within", "above"))
        short, widen = short if at.gradient_norm > tolerance else gradient, f": raise the tolerance{wider}"
    short += f", and the constraints are violated by {violation:.2g}" * (violation > 0)
    figures = {"why": why, "dtype": limits.dtype, "widen": widen, "violation": violation}
    return _REASONS[status].format(short=f"Not converged: {short}.", **figures)
