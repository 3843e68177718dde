"""The rotation group SO(n) = {R : RᵀR = I, det R = 1}, with the metric tr(ξᵀζ).

It is one of the two components of St(n, n), so it has Stiefel's projection and QR retraction. Tangent
vectors are RA with A skew. A turn by θ in one plane has length √2·θ. Half a turn has no single shortest
path, so there `logmap` is refused.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from quotorch._geometry.manifold import Verdict
from quotorch._torch.precision import in_working_precision, off_mps, widest
from quotorch.manifolds._linalg import angles, determinant_sign, identity_like, polar_factor
from quotorch.manifolds._orthonormal import Orthonormal

# Square roots to take. They leave angles under π/32, where 8 terms of arcsine's series are exact in float64.
_HALVINGS = 5
_ARCSINE = [math.comb(2 * k, k) / (4**k * (2 * k + 1)) for k in range(8)]


class SpecialOrthogonal(Orthonormal):
    """Rotations: real matrices of shape (..., n, n) with orthonormal columns and determinant +1.

    Args:
        precision: With `"mixed"`, the optimizers find a step's corrections in bfloat16, on a CPU that has
            instructions for that. The weight stays in float32, within 1e-4 of orthonormal. Elsewhere it is
            the same as `"full"`.
    """

    name = "SpecialOrthogonal"
    takes_complex = False

    @in_working_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return _oriented(super().retr(x, u))

    @in_working_precision
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """The geodesic R·exp(Rᵀξ)."""
        self._assert_check_shape(x.shape, "x")
        overlap = x.mT @ u
        return x @ torch.linalg.matrix_exp((overlap - overlap.mT) / 2)

    @in_working_precision
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """R·log(RᵀS), the tangent vector at R whose geodesic ends at S."""
        self._assert_check_shape(x.shape, "x")
        # Near half a turn, the first square root would magnify any error of orthogonality.
        turn = polar_factor(widest(x).mT @ widest(y))
        identity = identity_like(turn)
        if (torch.linalg.svdvals(identity + turn.detach()) < 8 * torch.finfo(x.dtype).eps).any():
            raise ValueError("x and y are half a turn apart, so no single path between them is the shortest")
        for _ in range(_HALVINGS):
            turn = polar_factor(identity + turn)  # the square root of a rotation
        # The eigenvalues of this skew matrix are i·sin θ, so its odd powers alternate in sign.
        sine = (turn - turn.mT) / 2
        series = torch.zeros_like(sine)
        for coefficient in reversed(_ARCSINE):
            series = coefficient * identity - series @ sine @ sine
        return widest(x) @ series @ sine * 2**_HALVINGS

    @in_working_precision
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """‖log(RᵀS)‖, which is √2·θ for a turn by θ in one plane."""
        self._assert_check_shape(x.shape, "x")
        halves = angles(x - y, x + y)  # their singular values are 2·sin(θ/2) and 2·cos(θ/2)
        return 2 * torch.linalg.vector_norm(halves.unsqueeze(-1), dim=(-2, -1), keepdim=keepdim)

    def _is_reflection(self, x: Tensor) -> bool:
        return bool((orientation(widest(off_mps(x))) < 0).any())

    def _from_noise(self, noise: Tensor) -> Tensor:
        return _oriented(super()._from_noise(noise))

    def _nearest(self, y: Tensor) -> Tensor:
        return polar_factor(y, rotation=True)

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if len(shape) >= 2 and shape[-2] != shape[-1]:
            return False, f"`{name}` is {shape[-2]}×{shape[-1]}, but a rotation is square: use Stiefel"
        return super()._check_shape(shape, name)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        ok, reason = super()._check_point_on_manifold(x, atol=atol, rtol=rtol)
        if ok and self._is_reflection(x):
            return False, "`x` has determinant −1, so it is a reflection: change the sign of one column"
        return ok, reason


def orientation(q: Tensor) -> Tensor:
    return determinant_sign(q.detach())[..., None, None]


def _oriented(q: Tensor) -> Tensor:
    return torch.cat([q[..., :-1], q[..., -1:] * orientation(q)], -1)
