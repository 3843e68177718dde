"""The oblique manifold: matrices whose rows, or columns, have length one. It is a product of spheres.

Each formula is the sphere's, for each vector x: the projection is ξ − x·Re⟨x, ξ⟩, and a geodesic is a great
circle. Source: Absil, Mahony and Sepulchre (2008). Opposite vectors have no single shortest path, so there
`logmap` is refused.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from quotorch._geometry.manifold import EmbeddedManifold, Verdict
from quotorch._torch.precision import entrywise_in_working_precision


class Oblique(EmbeddedManifold):
    """Real or complex matrices of shape (..., n, p) whose rows have length one.

    A complex point with p = 1 holds n phases.

    Args:
        dim: The dimension along which the length is one: −1 for the rows, or −2 for the columns.
    """

    def __init__(self, *, dim: int = -1) -> None:
        super().__init__()
        if dim not in (-1, -2):
            raise ValueError(f"dim is {dim!r}: give -1 for rows of length one, or -2 for columns")
        self.dim = dim

    @property
    def has_independent_rows(self) -> bool:  # type: ignore[override]
        """Whether a step of some rows leaves the others alone, as a sparse gradient needs."""
        return self.dim == -1

    @entrywise_in_working_precision
    def projx(self, x: Tensor) -> Tensor:
        """The nearest point. A vector of zeros is refused, as it has no direction."""
        self._assert_check_shape(x.shape, "x")
        largest = x.detach().abs().amax(self.dim, keepdim=True)
        if not (largest.isfinite() & (largest > 0)).all():
            vector = "row" if self.dim == -1 else "column"
            raise ValueError(f"a {vector} of `x` is zero or not finite: start from `manifold.random(n, p)`")
        return x / largest / self._norm(x / largest)

    @entrywise_in_working_precision
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        overlap = (x.conj() * u).real if x.is_complex() else x * u
        return torch.addcmul(u, x, overlap.sum(self.dim, keepdim=True), value=-1)

    @entrywise_in_working_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        y = x + u
        if y.dtype is not torch.float64:  # or the squares of a huge step would overflow
            y = y / y.detach().abs().amax(self.dim, keepdim=True).clamp_min(torch.finfo(y.dtype).tiny)
        return y / self._norm(y)

    @entrywise_in_working_precision
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        angle = self._norm(u)
        return x * angle.cos() + u * torch.sinc(angle / math.pi)

    @entrywise_in_working_precision
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        if (self._norm(x + y) < 8 * torch.finfo(x.dtype).eps).any():
            raise ValueError("x and y hold opposite vectors, so no single path between them is the shortest")
        return self.proju(x, y - x) / torch.sinc(self._angles(x, y) / math.pi)

    @entrywise_in_working_precision
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """The 2-norm of the angles between the vectors of `x` and those of `y`."""
        return torch.linalg.vector_norm(self._angles(x, y), dim=(-2, -1), keepdim=keepdim)

    @entrywise_in_working_precision
    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        mean = x.lerp(y, weight)
        return torch.where(self._norm(mean) == 0, y, mean / self._norm(mean))

    def second_moment(self, x: Tensor, u: Tensor) -> Tensor:
        return super().second_moment(x, u) if self.dim == -1 else super().second_moment(x.mT, u.mT).mT

    def extra_repr(self) -> str:
        return f"dim={self.dim}"

    def _angles(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * torch.atan2(self._norm(x - y), self._norm(x + y))

    def _norm(self, u: Tensor) -> Tensor:
        return torch.linalg.vector_norm(u, dim=self.dim, keepdim=True)

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if len(shape) < 2 or 0 in shape:
            return (
                False,
                f"`{name}` has shape {tuple(shape)}: give an (n, p) matrix, and (1, p) for one vector",
            )
        return True, None
