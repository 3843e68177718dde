"""What `minimize_psd` reports."""

from dataclasses import dataclass, field

from torch import Tensor

REASONS = {
    "running": "Not certified yet.",
    "callback": "Not certified: the callback asked to stop.",
    "interrupted": "Not certified: the search was interrupted.",
    "iterations": "Not certified: the limit on iterations was reached. Raise max_iterations, or the gap.",
    "rank": "Not certified: the optimum needs more columns. Raise max_rank, or the gap.",
    "precision": "Not certified: rounding hides any progress. Raise the gap, or scale the rows of X alike.",
    "stalled": "Not certified: no step lowers the cost. It may have a kink: smooth it, or raise the gap.",
    "unbounded": "Unbounded: the cost falls for as long as X grows. Check its sign, or add a constraint.",
    "infeasible": "Infeasible: no positive semidefinite matrix meets all the constraints.",
}


@dataclass(frozen=True)
class PSDResult:
    """The best matrix that `minimize_psd` has found, and what is proved of it.

    Attributes:
        factor: L, of shape (n, rank), for X = LLᵀ. The columns that carry the most come first.
        value: the cost there.
        bound: a number that the cost of no feasible matrix is under. It is −∞ if the trace is not given.
        certified: whether X is proved to be a global minimum, within the gap.
        status: why it stopped, for programs: `"certified"`, `"iterations"`, `"rank"`, `"precision"`,
            `"stalled"`, `"unbounded"`, `"infeasible"`, `"callback"` or `"interrupted"`. Until then, it is
            `"running"`.
        reason: the same for people, with what a certificate rests on, or else what to try next.
        violation: the largest absolute value among the `equalities`, or 0.
        iterations: the solver's steps, in all rounds.
        rounds: how often it has tried for a certificate.
    """

    factor: Tensor = field(repr=False)
    value: float
    bound: float
    certified: bool
    status: str
    reason: str
    violation: float
    iterations: int
    rounds: int

    @property
    def rank(self) -> int:
        """The number of the factor's columns."""
        return self.factor.shape[1]

    def __str__(self) -> str:
        violation = f" The equalities hold to {self.violation:.2g}." if self.violation else ""
        return (
            f"{self.reason}\nThe cost is {self.value:.10g} and the bound {self.bound:.10g}, at rank "
            f"{self.rank}, after {self.iterations:,} iterations.{violation}"
        )
