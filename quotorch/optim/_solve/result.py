"""What `minimize` reports."""

from dataclasses import dataclass, field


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
        converged: whether `gradient_norm` met the tolerance.
        value: the cost at the point that the parameters now hold.
        gradient_norm: the length of the Riemannian gradient there.
        iterations: the steps taken.
        evaluations: the calls of the cost.
        status: why it stopped, for programs: `"converged"`, `"iterations"`, `"callback"`,
            `"precision"`, `"unbounded"`, `"non-finite"`, `"noisy"` or `"stalled"`.
        reason: why it stopped, as a sentence, with what to try next.
        history: an `Iteration` for the start and for each step.
    """

    converged: bool
    value: float
    gradient_norm: float
    iterations: int
    evaluations: int
    status: str
    reason: str
    history: tuple[Iteration, ...] = field(repr=False)

    def __str__(self) -> str:
        return (
            f"{self.reason}\nThe cost is {self.value:.10g}, after {self.iterations:,} iterations and "
            f"{self.evaluations:,} evaluations."
        )
