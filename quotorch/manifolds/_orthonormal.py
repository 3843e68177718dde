"""What Stiefel, Grassmann and the rotation group share: points with UᴴU = I, under the metric Re tr(ξᴴζ).

Uᴴ is the conjugate transpose, which is Uᵀ for a real point.
"""

import torch
from torch import Tensor

from quotorch._checks import check_choice
from quotorch._device import may_check_results
from quotorch._old_formats import with_added_attributes
from quotorch._precision import in_working_precision, widest
from quotorch._protocols import Chart, Stepper
from quotorch.manifolds._linalg import add_product_, identity_like, polar_factor, product, sym
from quotorch.manifolds._matrix import TallMatrices, Verdict, rounding_allowance
from quotorch.manifolds._mixed import MOST_DRIFT, MixedStepper, mixing_pays
from quotorch.manifolds._qr import q_factor, write_q_factor_
from quotorch.manifolds._unchecked import exact_product, shortened, unchecked_q_factor


@with_added_attributes
class Orthonormal(TallMatrices):
    """The Stiefel manifold with the QR retraction. Subclasses override what differs for them."""

    _takes_complex = True

    def __init__(self, *, precision: str = "full") -> None:
        super().__init__()
        check_choice("precision", precision, ("full", "mixed"))
        self.precision = precision

    @in_working_precision
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        product = (u.conj() * (u if v is None else v)).real.sum((-2, -1), keepdim=keepdim)
        batch = x.shape[:-2] + ((1, 1) if keepdim else ())
        return product.expand(torch.broadcast_shapes(product.shape, batch))

    @in_working_precision
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, "x")
        return u - x @ self._not_tangent(x.mH @ u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    @in_working_precision
    def projx(self, x: Tensor) -> Tensor:
        """The nearest point. A rank-deficient matrix is refused, as it has no single nearest point."""
        self._require_full_rank(x)
        return self._nearest(widest(x))

    @in_working_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, "x")
        return q_factor(x + u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(y, v)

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
        """Average two points.

        Args:
            x: A point.
            y: Another point.
            weight: The share of `y`, from 0 to 1.

        Returns:
            The point nearest to (1 − weight)·x + weight·y.
        """
        return q_factor(self._nearest(x.lerp(y, weight)))

    def stepper(self, x: Tensor) -> Stepper:
        """Give the optimizers their fast path.

        Args:
            x: The point to step from, which the stepper moves in place.

        Returns:
            The operations of one optimizer step.
        """
        exact = self._exact_stepper(x)
        return MixedStepper(exact) if self.precision == "mixed" and mixing_pays(x) else exact

    def extra_repr(self) -> str:
        return "" if self.precision == "full" else f"precision={self.precision!r}"

    def _exact_stepper(self, x: Tensor) -> "OrthonormalStepper":
        return OrthonormalStepper(x)

    def _chart(self, x: Tensor, euclidean: Tensor, previous: object) -> Chart:
        return _OrthonormalChart(self, x, euclidean)

    def _not_tangent(self, overlap: Tensor) -> Tensor:
        """The part of the overlap Uᴴξ that is zero when ξ is tangent."""
        return sym(overlap)

    def _nearest(self, y: Tensor) -> Tensor:
        return polar_factor(y)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        wide = widest(x.detach())
        error = float((wide.mH @ wide - identity_like(wide)).abs().max())
        atol += MOST_DRIFT * (self.precision == "mixed")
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


class OrthonormalStepper:
    """A `Stepper` that takes four n×p×p products a step: two to project, and two to orthonormalize."""

    turns_vectors = False  # whether carried vectors must follow QR's turn of the basis

    def __init__(self, x: Tensor) -> None:
        self.x, self.checked = x, may_check_results(x)

    def gradient(self, euclidean: Tensor, *, decay: float = 0.0, projected: bool = False) -> Tensor:
        return euclidean  # ‖x‖ is constant, so there is nothing to decay

    def normal_part(self, overlap: Tensor) -> tuple[Tensor, float]:
        """The S and c for which c·US is the part of ξ that is not tangent, given the overlap Uᴴξ."""
        return torch.add(overlap, overlap.mH), 0.5

    def project_(self, u: Tensor) -> Tensor:
        if self.checked:
            normal, share = self.normal_part(product(self.x.mH, u))
            return add_product_(u, self.x, normal, alpha=-share)
        normal, share = self.normal_part(exact_product(self.x.mH, u))
        return u.sub_(exact_product(self.x, normal), alpha=share)

    def mean_square(self, u: Tensor) -> Tensor:
        if u.is_complex():  # torch counts an entry as two real numbers
            return (u.real.square() + u.imag.square()).mean(-1, keepdim=True) / 2
        return (u * u).mean(-1, keepdim=True)

    def move_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        if self.checked:
            write_q_factor_(self.x, self._before_qr(direction, float(length)))
        else:
            self.x.copy_(unchecked_q_factor(self._before_qr(shortened(direction * length), 1.0)))

    def _before_qr(self, direction: Tensor, length: float) -> Tensor:
        return torch.add(self.x, direction, alpha=length)


class _OrthonormalChart:
    """The `Chart` for `minimize`, built on the stepper's in-place operations."""

    preconditions = False

    def __init__(self, manifold: Orthonormal, x: Tensor, euclidean: Tensor) -> None:
        self.manifold, self.x, self.euclidean = manifold, x, euclidean
        self.tangent_ = manifold._exact_stepper(x).project_
        self.differential = self.tangent_(euclidean.clone())

    def precondition(self, covector: Tensor) -> Tensor:
        return covector

    def gradient(self) -> Tensor:
        return self.differential

    def retract(self, u: Tensor, length: float) -> Tensor:
        y = self.x.clone()
        self.manifold._exact_stepper(y).move_(u, length)
        return y

    def hessian(self, u: Tensor, euclidean_product: Tensor) -> Tensor:
        """Π(∇²f·u − u·sym(Uᴴ∇)) (Boumal, 2023, sections 7.3 and 9.7)."""
        return self.tangent_(euclidean_product - u @ sym(self.x.mH @ self.euclidean))
