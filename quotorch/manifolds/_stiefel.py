"""The Stiefel manifold St(p, n) = {U : UᵀU = I}, with the metric tr(ξᵀζ).

Projection is ξ − U sym(Uᵀξ). Every operation costs O(np²) and forms no n×n matrix.
Sources: Roy et al. (2019) for the QR retraction; Wen and Yin (2013) for the Cayley curve;
Edelman et al. (1998) for geodesics. Distance and logarithm have no closed form.
"""

import torch
from torch import Tensor

from quotorch._checks import check_choice
from quotorch._precision import in_working_precision, widest
from quotorch.manifolds._linalg import add_product_, identity_like, polar_factor, product, sym
from quotorch.manifolds._matrix import TallMatrices, Verdict, rounding_allowance
from quotorch.manifolds._qr import q_factor, write_q_factor_


class Stiefel(TallMatrices):
    """Matrices of shape (..., n, p) with orthonormal columns.

    Args:
        retraction: ``"qr"`` (the fastest), ``"polar"`` or ``"cayley"``.
    """

    name = "Stiefel"

    def __init__(self, *, retraction: str = "qr") -> None:
        super().__init__()
        check_choice("retraction", retraction, ("qr", "polar", "cayley"))
        self.retraction = retraction

    @in_working_precision
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        product = (u * (u if v is None else v)).sum((-2, -1), keepdim=keepdim)
        batch = x.shape[:-2] + ((1, 1) if keepdim else ())
        return product.expand(torch.broadcast_shapes(product.shape, batch))

    @in_working_precision
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, "x")
        return u - x @ sym(x.mT @ u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    @in_working_precision
    def projx(self, x: Tensor) -> Tensor:
        """The nearest point. A rank-deficient matrix has no single one, and is refused."""
        self._require_full_rank(x)
        return polar_factor(widest(x))

    @in_working_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, "x")
        if self.retraction == "qr":
            return q_factor(x + u)
        # The closing QR changes nothing in exact arithmetic, and keeps rounding from piling up.
        return q_factor(polar_factor(x + u) if self.retraction == "polar" else _cayley(x, u))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(y, v)

    @in_working_precision
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """The geodesic [U ξ] exp([[A, −ξᵀξ], [I, A]]) [exp(−A); 0], with A = Uᵀξ."""
        self._assert_check_shape(x.shape, "x")
        x, u = torch.broadcast_tensors(x, u)
        a = x.mT @ u
        top, bottom = torch.cat([a, -u.mT @ u], -1), torch.cat([identity_like(a).expand_as(a), a], -1)
        flow = torch.linalg.matrix_exp(torch.cat([top, bottom], -2))[..., : a.shape[-1]]
        return torch.cat([x, u], -1) @ (flow @ torch.linalg.matrix_exp(-a))

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        raise NotImplementedError("Stiefel has no exact distance: ‖x − y‖ is a lower bound on it")

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError("Stiefel has no exact logarithm: proju(x, y − x) is one to first order")

    @in_working_precision
    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        """The point nearest to (1 − weight)·x + weight·y."""
        return q_factor(polar_factor(x.lerp(y, weight)))

    def stepper(self, x: Tensor) -> "_StiefelStepper":
        """The in-place geometry of one optimizer step from ``x``."""
        return _StiefelStepper(self, x)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        wide = widest(x.detach())
        error = float((wide.mT @ wide - identity_like(wide)).abs().max())
        if x.is_floating_point() and error <= atol + rounding_allowance(x):
            return True, None
        full_rank, reason = self._check_full_rank(x)
        if full_rank:
            reason = f"xᵀx differs from I by {error:.1e}: `manifold.projx(x)` gives the nearest point"
        return False, reason

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        error = sym(widest(x).mT @ widest(u)).abs().amax((-2, -1))
        size = torch.linalg.vector_norm(widest(u), dim=-2).amax(-1)
        if (error <= atol + (rtol + rounding_allowance(u)) * size).all():
            return True, None
        return False, f"sym(xᵀu) reaches {error.max():.1e}, not 0: `manifold.proju(x, u)` is tangent"

    def extra_repr(self) -> str:
        return f"retraction={self.retraction!r}"


def _cayley(x: Tensor, u: Tensor) -> Tensor:
    """(I − W/2)⁻¹(I + W/2)x for the skew W = Pxᵀ − xPᵀ with Wx = u, by one p×p solve.

    With u = xA + N and xᵀN = 0, it equals (2x + N)(I − A/2 + NᵀN/4)⁻¹ − x.
    """
    a = x.mT @ u
    normal = u - x @ a
    core = identity_like(a) - (a - a.mT) / 4 + normal.mT @ normal / 4
    return (2 * x + normal) @ torch.linalg.inv_ex(core).inverse - x


class _StiefelStepper:
    """Four n×p×p products a step: two project the momentum, and two orthonormalize."""

    def __init__(self, manifold: Stiefel, x: Tensor) -> None:
        self.manifold = manifold
        self.x = x

    def gradient(self, euclidean: Tensor, *, decay: float = 0.0, projected: bool = False) -> Tensor:
        return euclidean  # ‖x‖ is constant, so there is nothing to decay

    def project_(self, u: Tensor) -> Tensor:
        overlap = product(self.x.mT, u)
        return add_product_(u, self.x, torch.add(overlap, overlap.mT), alpha=-0.5)

    def mean_square(self, u: Tensor) -> Tensor:
        return (u * u).mean(-1, keepdim=True)

    def move_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        if isinstance(length, Tensor):
            direction, length = direction * length, 1.0
        if self.manifold.retraction == "cayley":
            y = _cayley(self.x, direction * length)
        else:
            y = torch.add(self.x, direction, alpha=length)
        write_q_factor_(self.x, polar_factor(y) if self.manifold.retraction == "polar" else y)
