"""The quotient R*^{n×p}/O(p): full-rank L, where L and LR are the same point for every orthogonal R.

With G = LᵀL, the metrics are g(ξ, ζ) = tr(Gᵃ ξᵀζ). A vertical vector LΛ, with Λ skew, only rotates L. A
vector ζ is horizontal when Gᵃ ζᵀL is symmetric, and the horizontal vectors stand for the tangent space.
Sources: Roy et al. (2019) for a = −1; Massart and Absil (2020) for a = 0.

The geometry breaks down where L loses rank, so `Gram` damps it near there. The optimizers and `minimize` step
by `damped_inverse_metric`, which works at any rank.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from quotorch._geometry.manifold import QuotientManifold, Verdict
from quotorch._torch.precision import in_working_precision, widest
from quotorch._torch.products import gram_of, product
from quotorch._util.checks import check_choice
from quotorch.manifolds._gram import Gram, roots_of_gram, with_full_rank
from quotorch.manifolds._linalg import polar_factor, polar_without_waiting
from quotorch.manifolds._matrix import TallMatrices

_EXPONENTS = {"preconditioned": 1, "scale-invariant": -1, "euclidean": 0}


class Quotient(TallMatrices, QuotientManifold):
    """Full-rank matrices L of shape (..., n, p), for a cost that depends only on LLᵀ.

    L and LR are the same point for every orthogonal R. Below, G = LᵀL and ∇ is the Euclidean gradient.

    Args:
        metric: The Riemannian metric. `"preconditioned"` has the gradient ∇G⁻¹, which the optimizers damp, so
            that training is stable where the best L has a rank below p. `"scale-invariant"` has the gradient
            ∇G. `"euclidean"` has the gradient ∇, and is the only one with an exact `dist`, `logmap` and
            `expmap`.
    """

    name = "Quotient"
    rotates_columns = True

    def __init__(self, *, metric: str = "preconditioned") -> None:
        super().__init__()
        check_choice("metric", metric, _EXPONENTS)
        self.metric = metric

    @property
    def _exponent(self) -> int:
        return _EXPONENTS[self.metric]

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
        return -x @ Gram(x).rotation(x.mT @ u, self._exponent)

    def damped_inverse_metric(self, x: Tensor, gradient: Tensor) -> Callable[[Tensor], Tensor]:
        """Give the map by which steps turn a Euclidean gradient into their direction.

        Under the default metric it is u ↦ u(G + ηI)⁻¹, where η = ‖∇G^(−1/2)‖ is the exact gradient's length
        (Zhang, Fattahi and Zhang, 2021). That stays bounded as L loses rank, and η vanishes at a solution of
        full rank.

        Args:
            x: A point L, in float32 or float64.
            gradient: The Euclidean gradient ∇ there.

        Returns:
            A linear function of a tensor in the point's shape.
        """
        if self._exponent != 1:
            return lambda u: product(u, gram_of(x)) if self._exponent else u
        basis, roots = roots_of_gram(x)
        damping = torch.linalg.vector_norm(widest(gradient) @ basis / roots, dim=(-2, -1), keepdim=True)
        values = roots.square()
        rounding = torch.finfo(x.dtype).eps * values.amax(-1, keepdim=True)
        inverse = basis / (values + torch.maximum(damping, rounding)) @ basis.mT
        return lambda u: product(widest(u), inverse).to(u.dtype)

    def projx(self, x: Tensor) -> Tensor:
        """`x` itself. A rank-deficient matrix has no nearest point, and is refused."""
        self._require_full_rank(x)
        return x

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
        return x.lerp(y @ polar_without_waiting(y.mT @ x), weight)

    def _times_metric(self, x: Tensor, u: Tensor) -> Tensor:
        return self._times_gram_power(x, u, self._exponent)

    def _times_inverse_metric(self, x: Tensor, u: Tensor) -> Tensor:
        return self._times_gram_power(x, u, -self._exponent)

    def _times_gram_power(self, x: Tensor, u: Tensor, exponent: int) -> Tensor:
        self._assert_check_shape(x.shape, "x")
        if exponent == 0:
            return u.expand(torch.broadcast_shapes(x.shape, u.shape))
        return u @ (x.mT @ x if exponent == 1 else Gram(x).inverse())

    def _aligned(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v @ self._alignment(x, y).mT

    def _alignment(self, x: Tensor, y: Tensor) -> Tensor:
        """The R for which yR − x is horizontal at x: Procrustes, weighted by the metric."""
        wide = widest(x)
        return polar_factor(widest(y).mT @ self._times_inverse_metric(wide, wide)).to(x.dtype)

    def _with_full_rank(self, y: Tensor) -> Tensor:
        return with_full_rank(y)

    def _require_euclidean(self, operation: str) -> None:
        if self.metric != "euclidean":
            raise NotImplementedError(
                f"{operation} has no exact form under the {self.metric!r} metric: "
                "use Quotient(metric='euclidean'), or `retr` to take a step"
            )

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        return self._check_full_rank(x)

    def extra_repr(self) -> str:
        return f"metric={self.metric!r}"
