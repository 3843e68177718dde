"""The quotient R*^{n×p}/O(p): full-rank L, where L and LR are the same point for every orthogonal R.

With G = LᵀL, the metrics are g(ξ, ζ) = tr(Gᵃ ξᵀζ). A vertical vector LΛ, with Λ skew, only rotates L. A
vector ζ is horizontal when Gᵃ ζᵀL is symmetric, and the horizontal vectors stand for the tangent space.
Sources: Roy et al. (2019) for a = −1; Massart and Absil (2020) for a = 0.

The geometry breaks down where L loses rank, so `Gram` damps it near there. The optimizers and `minimize` step
by `damped_inverse_metric`, which works at any rank.
"""

import functools

import torch
from torch import Tensor

from quotorch._geometry.manifold import Preconditioner, QuotientManifold, Verdict
from quotorch._torch.precision import in_working_precision, widest
from quotorch._torch.products import gram_of, product
from quotorch._util.checks import check_choice
from quotorch.manifolds._gram import Gram, eigh_of_gram
from quotorch.manifolds._linalg import identity_like, polar_factor
from quotorch.manifolds._matrix import TallMatrices, rank_threshold, rounding_allowance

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

    def damped_inverse_metric(self, x: Tensor, gradient: Tensor) -> Preconditioner:
        """Give the map by which steps turn a Euclidean gradient into their direction.

        Under the default metric it is u ↦ u(G + I·η/κ)⁻¹, where η = ‖∇G^(−1/2)‖ is the exact gradient's
        length (Zhang, Fattahi and Zhang, 2021). That stays bounded as L loses rank, and η vanishes at a
        solution of full rank. For a cost of LLᵀ, ∇ = SL and the Hessian maps u to about κ·uG + Su. The
        optimizers take κ = 1, and `minimize` measures it.

        Args:
            x: A point L, in float32 or float64.
            gradient: The Euclidean gradient ∇ there.

        Returns:
            A function of a tensor u and of the cost's curvature κ.
        """
        if self._exponent == 0:
            return lambda u, curvature: u
        if self._exponent == -1:
            return lambda u, curvature: product(u, gram_of(x))
        wide, limits = widest(x), torch.finfo(x.dtype)
        basis = eigh_of_gram(wide)[1]
        # The roots of G's eigenvalues are computed from L, as G has lost the small ones to rounding.
        lengths = torch.linalg.vector_norm(wide @ basis, dim=-2, keepdim=True)
        longest = lengths.amax(-1, keepdim=True).clamp_min(limits.tiny**0.25)
        lengths = torch.maximum(lengths, rank_threshold(x) * longest)
        damping = torch.linalg.vector_norm(widest(gradient) @ basis / lengths, dim=(-2, -1), keepdim=True)

        @functools.cache
        def inverse(curvature: float) -> Tensor:
            shift = torch.maximum(damping / curvature, limits.eps * longest.square())
            return basis / (lengths.square() + shift) @ basis.mT

        return lambda u, curvature: product(widest(u), inverse(curvature)).to(u.dtype)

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
        return x.lerp(y @ polar_factor(y.mT @ x), weight)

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
        """Hold singular values just above rounding, so that a best point of lower rank is a valid point."""
        wide, least = widest(y), 2 * rank_threshold(y)
        gram = gram_of(wide)
        share = max(least * least, 256 * torch.finfo(wide.dtype).eps)
        margin = share * torch.linalg.matrix_norm(gram, keepdim=True)
        failed = torch.linalg.cholesky_ex(torch.addcmul(gram, margin, identity_like(gram), value=-1)).info
        if not failed.any() or not gram.isfinite().all():
            return y
        left, singular, right = torch.linalg.svd(wide, full_matrices=False)
        floor = (least * singular[..., :1]).clamp_min(torch.finfo(y.dtype).tiny ** 0.5)
        return (wide + (left * (floor - singular).clamp_min(0).unsqueeze(-2)) @ right).to(y.dtype)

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
