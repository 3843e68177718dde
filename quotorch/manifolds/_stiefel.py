"""The Stiefel manifold St(p, n) = {U : UᴴU = I}, real or complex, with the metric Re tr(ξᴴζ).

Projection is ξ − U sym(Uᴴξ). Every operation costs O(np²) and forms no n×n matrix.
Sources: Roy et al. (2019) for the QR retraction; Wen and Yin (2013) for the Cayley curve;
Edelman et al. (1998) for geodesics. Distance and logarithm have no closed form.
"""

import torch
from torch import Tensor

from quotorch._torch.precision import in_working_precision
from quotorch._util.checks import check_choice
from quotorch.manifolds._linalg import identity_like, inverse_of, polar_without_waiting
from quotorch.manifolds._orthonormal import Orthonormal


class Stiefel(Orthonormal):
    """Real or complex matrices of shape (..., n, p) with orthonormal columns.

    A real square matrix keeps the sign of its determinant through every step. For rotations alone, use
    `SpecialOrthogonal`.

    Args:
        retraction: How a step is brought back onto the manifold: `"qr"`, which is the fastest, `"polar"`,
            which is of second order, or `"cayley"`.
        precision: With `"mixed"`, the optimizers find a step's corrections in bfloat16, on a CPU that has
            instructions for that. The weight stays in float32, within 1e-4 of orthonormal. Elsewhere it is
            the same as `"full"`.
    """

    name = "Stiefel"

    def __init__(self, *, retraction: str = "qr", precision: str = "full") -> None:
        super().__init__(precision=precision)
        check_choice("retraction", retraction, ("qr", "polar", "cayley"))
        if precision == "mixed" and retraction != "qr":
            raise ValueError(f"precision='mixed' needs the retraction 'qr', and not {retraction!r}")
        self.retraction = retraction

    @property
    def reversible(self) -> bool:  # type: ignore[override]
        """Whether a step back undoes a step."""
        return self.retraction == "cayley"

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Cayley's curve is a rotation, which turns `v` too. So going back undoes it, as samplers need."""
        y = self.retr(x, u)
        return y, self.transp(x, y, self._turned(x, u, v) if self.reversible else v)

    @in_working_precision
    def _turned(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """(I − W/2)⁻¹(I + W/2)v for W = ABᴴ, with A = [P, x] and B = [x, −P], by one 2p×2p solve."""
        x, half = torch.broadcast_tensors(x, u - x @ (x.mH @ u) / 2)
        left, right = torch.cat([half, x], -1), torch.cat([x, -half], -1)
        return v + left @ (inverse_of(identity_like(left) - right.mH @ left / 2) @ (right.mH @ v))

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Raises `NotImplementedError`, as the distance has no closed form."""
        raise NotImplementedError("Stiefel has no exact distance: ‖x − y‖ is a lower bound on it")

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Raises `NotImplementedError`, as the logarithm has no closed form."""
        raise NotImplementedError("Stiefel has no exact logarithm: proju(x, y − x) is one to first order")

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [f"retraction={self.retraction!r}", super().extra_repr()]))

    def _curve(self, x: Tensor, u: Tensor) -> Tensor:
        """After these two, the QR changes nothing in exact arithmetic, and keeps rounding from piling up."""
        if self.retraction == "polar":
            return polar_without_waiting(x + u)
        return _cayley(x, u) if self.retraction == "cayley" else x + u


def _cayley(x: Tensor, u: Tensor) -> Tensor:
    """(I − W/2)⁻¹(I + W/2)x for the skew W = Pxᴴ − xPᴴ with Wx = u, by one p×p solve.

    With u = xA + N and xᴴN = 0, it equals (2x + N)(I − A/2 + NᴴN/4)⁻¹ − x.
    """
    a = x.mH @ u
    normal = u - x @ a
    identity = identity_like(a)
    # Beside a huge step of low rank, rounding loses I. A few roundings on the diagonal keep the core regular.
    guard = 1 + 4 * torch.finfo(a.dtype).eps * identity
    core = identity - (a - a.mH) / 4 + normal.mH @ normal / 4 * guard
    return (2 * x + normal) @ inverse_of(core) - x
