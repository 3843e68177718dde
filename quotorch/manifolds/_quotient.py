"""The quotient R*^{n×p}/O(p): full-rank L, where L and LR are the same point for every orthogonal R.

With G = LᵀL, the metrics are g(ξ, ζ) = tr(Gᵃ ξᵀζ). A vertical vector LΛ, with Λ skew, only rotates L. A
vector ζ is horizontal when Gᵃ ζᵀL is symmetric, and the horizontal vectors stand for the tangent space.
Sources: Roy et al. (2019) for a = −1; Massart and Absil (2020) for a = 0.

The geometry breaks down where L loses rank, so `Gram` damps it near there. The optimizers step by a rule that
works at any rank: see `_damping`.
"""

import torch
from torch import Tensor

from quotorch._checks import check_choice
from quotorch._device import may_check_results
from quotorch._precision import in_working_precision, widest
from quotorch._protocols import Chart, FreeStepper
from quotorch.manifolds._damping import damped_gradient
from quotorch.manifolds._gram import Gram
from quotorch.manifolds._linalg import add_product_, polar_factor, times
from quotorch.manifolds._matrix import TallMatrices, Verdict, rounding_allowance
from quotorch.manifolds._quotient_chart import PreconditionedChart, QuotientChart, ScaleInvariantChart
from quotorch.manifolds._solvers import Solver, solver_at
from quotorch.manifolds._unchecked import exact_gram, exact_product

_EXPONENTS = {"preconditioned": 1, "scale-invariant": -1, "euclidean": 0}


class Quotient(TallMatrices):
    """Full-rank matrices L of shape (..., n, p), for a cost that depends only on LLᵀ.

    L and LR are the same point for every orthogonal R. Below, G = LᵀL and ∇ is the Euclidean gradient.

    Args:
        metric: The Riemannian metric. `"preconditioned"` has the gradient ∇G⁻¹, which the optimizers damp, so
            that training is stable where the best L has a rank below p. `"scale-invariant"` has the gradient
            ∇G. `"euclidean"` has the gradient ∇, and is the only one with an exact `dist`, `logmap` and
            `expmap`.
    """

    name = "Quotient"

    def __init__(self, *, metric: str = "preconditioned") -> None:
        super().__init__()
        check_choice("metric", metric, _EXPONENTS)
        self.metric = metric

    @property
    def _exponent(self) -> int:
        return _EXPONENTS[self.metric]

    @in_working_precision
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        weighted = self._times_gram_power(x, u, self._exponent)
        return (weighted * (u if v is None else v)).sum((-2, -1), keepdim=keepdim)

    @in_working_precision
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The horizontal part of `u`: the part that changes LLᵀ."""
        return u - self.proj_vertical(x, u)

    @in_working_precision
    def proj_vertical(self, x: Tensor, u: Tensor) -> Tensor:
        """Take the part of a vector that only rotates L, and so leaves LLᵀ as it is.

        Args:
            x: A point L.
            u: Any tensor of the point's shape.

        Returns:
            The vertical part of `u`.
        """
        self._assert_check_shape(x.shape, "x")
        return -x @ Gram(x, differentiable=True).rotation(x.mT @ u, self._exponent)

    @in_working_precision
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, self._times_gram_power(x, u, -self._exponent))

    def projx(self, x: Tensor) -> Tensor:
        """`x` itself. A rank-deficient matrix has no nearest point, and is refused."""
        self._require_full_rank(x)
        return x

    @in_working_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return x + self.proju(x, u)

    @in_working_precision
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Rotate `v` as `x` must be rotated to match `y`, then project it at `y`.

        So the result is right whichever matrices stand for the two points.
        """
        return self.proju(y, v @ self._alignment(x, y).mT)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y = self.retr(x, u)
        return y, self.proju(y, v)  # after a horizontal step, y is aligned with x already

    def transp_follow_retr(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.retr_transp(x, u, v)[1]

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        self._require_euclidean("expmap")
        return self.retr(x, u)

    @in_working_precision
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        self._require_euclidean("logmap")
        return y @ self._alignment(x, y) - x

    @in_working_precision
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """The Bures–Wasserstein distance between xxᵀ and yyᵀ."""
        self._require_euclidean("dist")
        return torch.linalg.vector_norm(self.logmap(x, y), dim=(-2, -1), keepdim=keepdim)

    @in_working_precision
    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        """Average two points, whichever matrices stand for them.

        Args:
            x: A point.
            y: Another point. It is rotated to match `x` first, so that x and −x do not cancel.
            weight: The share of `y`, from 0 to 1.

        Returns:
            The point (1 − weight)·x + weight·y.
        """
        return x.lerp(y @ polar_factor(y.mT @ x), weight)

    def stepper(self, x: Tensor) -> FreeStepper:
        """Give the optimizers their fast path.

        Args:
            x: The point to step from, which the stepper moves in place.

        Returns:
            The operations of one optimizer step.
        """
        return _QuotientStepper(x, self._exponent)

    def _chart(self, x: Tensor, euclidean: Tensor, previous: PreconditionedChart | None) -> Chart:
        if self._exponent == 1:
            return PreconditionedChart(x, euclidean, previous)
        return (QuotientChart if self._exponent == 0 else ScaleInvariantChart)(x, euclidean)

    def _times_gram_power(self, x: Tensor, u: Tensor, exponent: int) -> Tensor:
        self._assert_check_shape(x.shape, "x")
        if exponent == 0:
            return u.expand(torch.broadcast_shapes(x.shape, u.shape))
        return u @ Gram(x, differentiable=True).power(exponent)

    def _alignment(self, x: Tensor, y: Tensor) -> Tensor:
        """The R for which yR − x is horizontal at x: Procrustes, weighted by the metric."""
        wide = widest(x)
        return polar_factor(widest(y).mT @ self._times_gram_power(wide, wide, -self._exponent)).to(x.dtype)

    def _require_euclidean(self, operation: str) -> None:
        if self.metric != "euclidean":
            raise NotImplementedError(
                f"{operation} has no exact form under the {self.metric!r} metric: "
                "use Quotient(metric='euclidean'), or `retr` to take a step"
            )

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        return self._check_full_rank(x)

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        error = torch.linalg.matrix_norm(self.proj_vertical(widest(x), widest(u)))
        if (error <= atol + (rtol + rounding_allowance(u)) * torch.linalg.matrix_norm(widest(u))).all():
            return True, None
        return False, f"u has a vertical part of size {error.max():.1e}: `manifold.proju(x, u)` has none"

    def extra_repr(self) -> str:
        return f"metric={self.metric!r}"


class _QuotientStepper:
    """A `FreeStepper`.

    The optimizers follow `free_gradient`, and project only with `gradient="projected"`.
    """

    def __init__(self, x: Tensor, exponent: int) -> None:
        self.x = x
        self.exponent = exponent
        self._solver: Solver | None = None

    def free_gradient(self, euclidean: Tensor, *, decay: float = 0.0) -> Tensor:
        """The gradient, not projected.

        Near rank loss the projection explodes, and the vertical part that it would remove only rotates L.
        """
        gradient = euclidean
        if self.exponent == 1:
            gradient = damped_gradient(self.x, euclidean)
        elif self.exponent == -1:
            gradient = (times if may_check_results(self.x) else exact_product)(euclidean, exact_gram(self.x))
        return self._decayed(gradient, decay)

    def gradient(self, euclidean: Tensor, *, decay: float = 0.0, projected: bool = False) -> Tensor:
        if not projected and self.exponent != 0:
            euclidean = times(euclidean, self._gram().power(-self.exponent))
        return self._decayed(euclidean, decay)

    def project_(self, u: Tensor) -> Tensor:
        return add_product_(u, self.x, self._gram().rotation(self.x.mT @ u, self.exponent))

    def mean_square(self, u: Tensor) -> Tensor:
        return (u * u).mean(-1, keepdim=True)

    def move_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        if isinstance(length, Tensor):
            direction, length = direction * length, 1.0
        self.x.add_(direction, alpha=length)

    def _decayed(self, gradient: Tensor, decay: float) -> Tensor:
        # Weight decay does not go through the metric: x is horizontal already, and xG⁻¹ would explode as x
        # shrinks.
        return gradient.add(self.x, alpha=decay) if decay else gradient

    def _gram(self) -> Solver:
        if self._solver is None:
            self._solver = solver_at(self.x, self.exponent)
        return self._solver
