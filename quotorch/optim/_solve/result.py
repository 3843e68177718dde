"""What `minimize` and `minimize_each` report."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Iteration:
    """The state after `iteration` steps, with the calls of the cost and the seconds taken so far."""

    iteration: int
    value: float
    gradient_norm: float
    evaluations: int
    seconds: float


@dataclass(frozen=True)
class Result:
    """Where `minimize` stopped, and why.

    Attributes:
        converged: whether the point is a minimum as far as can be told, and meets any constraints.
        value: the cost at the point that the parameters now hold.
        gradient_norm: the length of the Riemannian gradient there.
        iterations: the steps taken.
        evaluations: the calls of the cost.
        status: why it stopped, for programs: `"converged"`, `"iterations"`, `"callback"`,
            `"precision"`, `"unbounded"`, `"non-finite"`, `"noisy"`, `"stalled"` or `"infeasible"`.
        reason: why it stopped, as a sentence, with what to try next.
        history: an `Iteration` for the start and for each step.
        violation: the largest violation of a constraint, or 0.
        curvature: the lowest curvature that was seen at the end, in the metric or that of the preconditioner.
            It is an estimate from above of the Hessian's lowest eigenvalue. None if there was no search.
        multipliers: under `"equalities"` and `"inequalities"`, the y that makes the gradient of
            f + ⟨y, constraints⟩ vanish, in the form that the constraints have.
        solution: with `differentiable=True`, a tensor with a graph for each parameter that was trained.
    """

    converged: bool
    value: float
    gradient_norm: float
    iterations: int
    evaluations: int
    status: str
    reason: str
    history: tuple[Iteration, ...] = field(repr=False)
    violation: float = 0.0
    curvature: float | None = None
    multipliers: dict[str, Any] = field(default_factory=dict, repr=False)
    solution: tuple[Tensor, ...] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return (
            f"{self.reason}\nThe cost is {self.value:.10g}, after {self.iterations:,} iterations and "
            f"{self.evaluations:,} evaluations."
        )


@dataclass(frozen=True, eq=False)
class BatchResult:
    """Where `minimize_each` stopped. Each tensor but those of `solution` has the shape (k,)."""

    converged: Tensor
    value: Tensor
    gradient_norm: Tensor
    iterations: Tensor
    evaluations: int
    status: tuple[str, ...] = field(repr=False)
    has_gradient: Tensor = field(repr=False)
    solution: tuple[Tensor, ...] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        counts = Counter(self.status)
        converged = counts.pop("converged", 0)
        others = ", ".join(f'{count:,} as "{status}"' for status, count in counts.most_common())
        return (
            f"{converged:,} of {len(self.status):,} problems converged, in {self.evaluations:,} evaluations."
            + (f" The others ended: {others}." if others else "")
        )
