"""Matrices LRᵀ of a fixed rank r, as the quotient of the pairs (L, R) by (LM, RM⁻ᵀ) for any invertible M.

The metric is tr(RᵀR·ξ_Lᵀζ_L) + tr(LᵀL·ξ_Rᵀζ_R), whose gradient is (∇_L(RᵀR)⁻¹, ∇_R(LᵀL)⁻¹). In it, the
condition number of LRᵀ does not slow a solver down. A vertical vector is (LΛ, −RΛᵀ). Source: Mishra, Apuroop
and Sepulchre (2012). The geometry breaks down where a factor loses rank, so steps are damped as on
`Quotient`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quotorch._geometry.manifold import QuotientManifold, Verdict
from quotorch._torch.precision import in_working_precision, widest
from quotorch._util.checks import check_count
from quotorch.manifolds._gram import Gram, with_full_rank
from quotorch.manifolds._linalg import identity_like, inverse_of, polar_without_waiting, q_factor, sym
from quotorch.manifolds._matrix import TallMatrices, rank_threshold


class FixedRank(TallMatrices, QuotientManifold):
    """Real m×n matrices of rank r, for a cost that depends only on LRᵀ.

    A point has the shape (..., m + n, r), and holds L above R.

    Args:
        rows: m, the number of L's rows.
    """

    def __init__(self, *, rows: int) -> None:
        super().__init__()
        check_count("rows", rows)
        self.rows = rows

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Split a point, or a vector, into its two factors.

        Args:
            x: A tensor of shape (..., m + n, r).

        Returns:
            L, of shape (..., m, r), and R, of shape (..., n, r). Both are views of `x`.
        """
        return x[..., : self.rows, :], x[..., self.rows :, :]

    @in_working_precision
    def proj_vertical(self, x: Tensor, u: Tensor) -> Tensor:
        """Take the part of a vector that leaves LRᵀ as it is.

        Args:
            x: A point.
            u: Any tensor of the point's shape.

        Returns:
            The vertical part of `u`.
        """
        self._assert_check_shape(x.shape, "x")
        left, right = self.factors(x)
        of_left, of_right = self._coefficients(x, u)
        change = (of_left - of_right.mT) / 2
        return torch.cat([left @ change, -right @ change.mT], -2)

    def damped_inverse_metric(self, x: Tensor, gradient: Tensor) -> Callable[[Tensor], Tensor]:
        """Give the map by which steps turn a Euclidean gradient into their direction.

        For balanced factors, with LᵀL = RᵀR = Σ, it is u ↦ u(Σ + ηI)⁻¹, where η is the exact gradient's
        length. Other factors are balanced first, so that the step of LRᵀ is the same for all of them.

        Args:
            x: A point, in float32 or float64.
            gradient: The Euclidean gradient there.

        Returns:
            A linear function of a tensor in the point's shape.
        """
        # With LᵀL = TᵀT and RᵀR = UᵀU, the two Hermitian factors of TUᵀ are Σ, each in a basis of its own.
        roots = [_root_of_gram(factor) for factor in self.factors(x)]
        core = roots[0] @ roots[1].mT
        turn, identity = polar_without_waiting(core), identity_like(core)
        rounding = max(torch.finfo(x.dtype).eps, 8 * torch.finfo(core.dtype).eps) * _norm(core)
        sides = [sym(one) + rounding * identity for one in (core @ turn.mT, turn.mT @ core)]
        # H·Hᵀ is (RᵀR)⁻¹, and then (LᵀL)⁻¹.
        halves = [root.mT @ inverse_of(side) for root, side in zip(roots, sides, strict=True)]
        damping = _norm(self._times(widest(gradient), *halves))
        inverses = [
            half @ inverse_of(side + damping * identity) @ root
            for half, side, root in zip(halves, sides, roots, strict=True)
        ]
        return lambda u: self._times(widest(u), *inverses).to(u.dtype)

    def projx(self, x: Tensor) -> Tensor:
        """`x` itself. A rank-deficient factor has no nearest point, and is refused."""
        self._require_full_rank(x)
        return x

    @in_working_precision
    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        change, _ = self._coefficients(y, x)
        return x.lerp(self._times(y, change, inverse_of(change).mT), weight)

    def extra_repr(self) -> str:
        return f"rows={self.rows}"

    def _times(self, u: Tensor, for_left: Tensor, for_right: Tensor) -> Tensor:
        left, right = self.factors(u)
        return torch.cat([left @ for_left, right @ for_right], -2)

    def _coefficients(self, x: Tensor, u: Tensor) -> list[Tensor]:
        """L⁺u_L and R⁺u_R."""
        found, identity = [], widest(identity_like(x))
        for factor, part in zip(self.factors(x), self.factors(u), strict=True):
            inverse = torch.linalg.solve_triangular(_root_of_gram(factor), identity, upper=True)
            found.append((inverse @ (inverse.mT @ (widest(factor).mT @ widest(part)))).to(x.dtype))
        return found

    def _times_metric(self, x: Tensor, u: Tensor) -> Tensor:
        return self._times(u, *(factor.mT @ factor for factor in reversed(self.factors(x))))

    def _times_inverse_metric(self, x: Tensor, u: Tensor) -> Tensor:
        return self._times(u, *(Gram(factor).inverse() for factor in reversed(self.factors(x))))

    def _aligned(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._times(v, *self._coefficients(x, y))

    def _with_full_rank(self, y: Tensor) -> Tensor:
        return torch.cat([with_full_rank(factor) for factor in self.factors(y)], -2)

    def _random_symmetry(self, x: Tensor, t: float) -> Tensor:
        """The group's action, for `check_manifold`: a random M at a distance of about t from the identity."""
        rank = x.shape[-1]
        exponent = torch.randn(rank, rank, dtype=torch.float64, device="cpu") * (t / (2 * rank**0.5))
        return self._times(x, *(torch.linalg.matrix_exp(one).to(x) for one in (exponent, -exponent.T)))

    def _from_noise(self, noise: Tensor) -> Tensor:
        return torch.cat([q_factor(factor) for factor in self.factors(noise)], -2)

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if len(shape) >= 2 and not 0 < shape[-1] <= min(self.rows, shape[-2] - self.rows):
            return False, (
                f"`{name}` has shape {tuple(shape)}: give (m + n, r), with m = {self.rows} and a rank r of "
                "at most m and n"
            )
        return super()._check_shape(shape, name)

    def _check_full_rank(self, x: Tensor) -> Verdict:
        verdicts = [TallMatrices._check_full_rank(self, factor) for factor in self.factors(x)]
        return next((verdict for verdict in verdicts if not verdict[0]), (True, None))

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        return self._check_full_rank(x)


def _root_of_gram(factor: Tensor) -> Tensor:
    """The triangular T of LᵀL + δ²I = TᵀT, in float64, where δ is the rounding of L's singular values."""
    wide = widest(factor)
    least = rank_threshold(factor) * _norm(wide.detach()).clamp_min(torch.finfo(factor.dtype).tiny ** 0.25)
    return torch.linalg.qr(torch.cat([wide, least * identity_like(wide)], -2)).R


def _norm(a: Tensor) -> Tensor:
    return torch.linalg.vector_norm(a, dim=(-2, -1), keepdim=True)
