"""What Stiefel, Grassmann and the rotation group share: points with UᴴU = I, under the metric Re tr(ξᴴζ).

Uᴴ is the conjugate transpose, which is Uᵀ for a real point.
"""

import torch
from torch import Tensor

from quotorch._geometry.manifold import EmbeddedManifold, Verdict, rounding_allowance
from quotorch._torch.precision import in_working_precision, widest
from quotorch._util.checks import check_choice
from quotorch._util.old_formats import with_added_attributes
from quotorch.manifolds._linalg import (
    identity_like,
    polar_factor,
    polar_without_waiting,
    q_factor,
    shortened,
    sym,
)
from quotorch.manifolds._matrix import TallMatrices

MIXED_DRIFT = 1e-4  # the largest entry of UᵀU − I under `precision="mixed"`


@with_added_attributes
class Orthonormal(TallMatrices, EmbeddedManifold):
    """The Stiefel manifold with the QR retraction. Subclasses override what differs for them."""

    retraction = "qr"

    def __init__(self, *, precision: str = "full") -> None:
        super().__init__()
        check_choice("precision", precision, ("full", "mixed"))
        self.precision = precision

    @in_working_precision
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, "x")
        return u - x @ self._not_tangent(x.mH @ u)

    @in_working_precision
    def projx(self, x: Tensor) -> Tensor:
        """The nearest point. A rank-deficient matrix is refused, as it has no single nearest point."""
        self._require_full_rank(x)
        return self._nearest(widest(x))

    @in_working_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, "x")
        return q_factor(self._curve(x, self._bounded(u)))

    @in_working_precision
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """The geodesic [U ξ] exp([[A, −ξᴴξ], [I, A]]) [exp(−A); 0], with A = Uᴴξ."""
        self._assert_check_shape(x.shape, "x")
        x, u = torch.broadcast_tensors(x, u)
        a = x.mH @ u
        top, bottom = torch.cat([a, -u.mH @ u], -1), torch.cat([identity_like(a).expand_as(a), a], -1)
        flow = torch.linalg.matrix_exp(torch.cat([top, bottom], -2))[..., : a.shape[-1]]
        return torch.cat([x, u], -1) @ (flow @ torch.linalg.matrix_exp(-a))

    @in_working_precision
    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        return self._from_noise(polar_without_waiting(x.lerp(y, weight)))  # valid at a tie too

    def extra_repr(self) -> str:
        return "" if self.precision == "full" else f"precision={self.precision!r}"

    def _not_tangent(self, overlap: Tensor) -> Tensor:
        """The part of the overlap Uᴴξ that is zero when ξ is tangent."""
        return sym(overlap)

    def _bounded(self, u: Tensor) -> Tensor:
        """Beside a step longer than 0.01/ε, a square point is lost to rounding, and so is its determinant."""
        return shortened(u, 0.01 / torch.finfo(u.dtype).eps) if u.shape[-1] == u.shape[-2] else u

    def _curve(self, x: Tensor, u: Tensor) -> Tensor:
        """The matrix whose QR factor ends the step u."""
        return x + u

    def _nearest(self, y: Tensor) -> Tensor:
        return polar_factor(y)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        wide = widest(x.detach())
        error = float((wide.mH @ wide - identity_like(wide)).abs().max())
        atol += MIXED_DRIFT * (self.precision == "mixed")
        if self._takes(x.dtype) and error <= atol + rounding_allowance(x):
            return True, None
        full_rank, reason = self._check_full_rank(x)
        if full_rank:
            reason = f"xᵀx differs from I by {error:.1e}: `manifold.projx(x)` gives the nearest point"
        return False, reason

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        error = self._not_tangent(widest(x).mH @ widest(u)).abs().amax((-2, -1))
        size = torch.linalg.vector_norm(widest(u), dim=-2).amax(-1)
        if (error <= atol + (rtol + rounding_allowance(u)) * size).all():
            return True, None
        return False, f"u is {error.max():.1e} from the tangent space: `manifold.proju(x, u)` is in it"
