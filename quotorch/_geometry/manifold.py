"""The bases of quotorch's manifolds: embedded submanifolds and quotients (Absil, Mahony and Sepulchre, 2008).

Each derives the remaining formulas from a few. The optimizers and `minimize` follow from the formulas alone.
"""

from collections.abc import Callable, Hashable
from typing import Any

import geoopt
import torch
from torch import Tensor

from quotorch._torch.precision import in_working_precision

Verdict = tuple[bool, str | None]
# u, κ ↦ the inverse of the metric, damped for a cost of curvature κ, applied to u
Preconditioner = Callable[[Tensor, float], Tensor]


class Manifold(geoopt.Manifold):
    """What quotorch asks of a manifold beyond geoopt's methods. Each has a default."""

    ndim = 2
    reversible = False
    takes_complex = False
    rotates_columns = False  # whether x and xR are one point, so that the columns must be a layer's outputs

    def second_moment(self, x: Tensor, u: Tensor) -> Tensor:
        """Give the squares that Adam and RMSprop average: one for each row, so that they commute with xR.

        Args:
            x: A point.
            u: A tangent vector.

        Returns:
            A real tensor that broadcasts against `u`.
        """
        if u.is_complex():  # torch counts an entry as two real numbers
            return (u.real.square() + u.imag.square()).mean(-1, keepdim=True) / 2
        return (u * u).mean(-1, keepdim=True)

    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        """Average two points, whichever matrices stand for them.

        Args:
            x: A point.
            y: Another point.
            weight: The share of `y`, from 0 to 1.

        Returns:
            The point nearest to (1 − weight)·x + weight·y.
        """
        return self.projx(x.lerp(y, weight))

    def _stacking_key(self) -> Hashable:
        """Equal for manifolds whose points may step as one batch. A user's class may hide state: None."""
        if not type(self).__module__.startswith("quotorch.") or any(map(callable, vars(self).values())):
            return None
        return type(self), self.extra_repr(), *map(id, (*self.parameters(), *self.buffers()))

    def _is_reflection(self, x: Tensor) -> bool:
        """Whether the nearest point to `x` reverses one of its directions."""
        return False


class EmbeddedManifold(Manifold):
    """A submanifold with the metric Re⟨ξ, ζ⟩ of the space around it, given by `projx` and `proju`."""

    @in_working_precision
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        products = (u.conj() * (u if v is None else v)).real
        products = products.expand(torch.broadcast_shapes(products.shape, x.shape))
        return products.sum(tuple(range(-self.ndim, 0)), keepdim=keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.projx(x + u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(y, v)


class QuotientManifold(Manifold):
    """An open set of matrices, divided by a group. Horizontal vectors stand for the tangent vectors.

    It is given by its metric, its vertical part, and the change of representative. Near the set's edge the
    exact gradient and projection explode, so steps follow `damped_inverse_metric` and project nothing.
    """

    proj_vertical: Callable[[Tensor, Tensor], Tensor]
    damped_inverse_metric: Callable[[Tensor, Tensor], Preconditioner]
    _times_metric: Callable[[Tensor, Tensor], Tensor]
    _times_inverse_metric: Callable[[Tensor, Tensor], Tensor]
    _aligned: Callable[[Tensor, Tensor, Tensor], Tensor]  # x, y, v ↦ v, moved as x must be to match y
    _with_full_rank: Callable[[Tensor], Tensor]

    @in_working_precision
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return (self._times_metric(x, u) * (u if v is None else v)).sum((-2, -1), keepdim=keepdim)

    @in_working_precision
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The horizontal part of `u`: the part that changes the point, and not only its matrix."""
        return u - self.proj_vertical(x, u)

    @in_working_precision
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, self._times_inverse_metric(x, u))

    @in_working_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return x + self.proju(x, u)

    @in_working_precision
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Align `v` with `y` and project it there, so that any matrices may stand for the two points."""
        return self.proju(y, self._aligned(x, y, v))


def unscaled(manifold: Any) -> Any:
    """The manifold inside any `geoopt.Scaled`. It has the same points, and another metric."""
    while isinstance(manifold, geoopt.Scaled):
        manifold = manifold.base
    return manifold
