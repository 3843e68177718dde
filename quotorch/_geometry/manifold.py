"""The bases of quotorch's manifolds: embedded submanifolds and quotients (Absil, Mahony and Sepulchre, 2008).

Each derives the remaining formulas from a few. The optimizers and `minimize` follow from the formulas alone.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import geoopt
import torch
from geoopt.utils import size2shape
from torch import Tensor

from quotorch._torch.precision import in_working_precision, off_mps, widest, working_dtype

Verdict = tuple[bool, str | None]


class Manifold(geoopt.Manifold):
    """What quotorch asks of a manifold beyond geoopt's methods. Each has a default."""

    ndim = 2
    reversible = False
    takes_complex = False
    is_tall = False  # whether a point has no more columns than rows, so that a wide weight is transposed
    has_independent_rows = False  # whether each row is a point of its own, so that some may step alone
    rotates_columns = False  # whether x and xR are one point, so that the columns must be a layer's outputs

    @property
    def name(self) -> str:
        """The name that geoopt's messages use."""
        return type(self).__name__

    def random(
        self,
        *size: Any,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw a well-conditioned point. Orthonormal matrices and unit vectors are uniformly distributed.

        Args:
            *size: The point's shape, as separate numbers or as one tuple.
            dtype: The point's dtype. The default is torch's.
            device: The point's device. The default is torch's.
            generator: The source of random numbers. The default is torch's global one.

        Returns:
            A `geoopt.ManifoldTensor` on this manifold.
        """
        shape = size2shape(*size)
        self._assert_check_shape(shape, "x")
        dtype = dtype or torch.get_default_dtype()
        if not self._takes(dtype):
            raise ValueError(f"dtype is {dtype}: {self._dtype_remedy()}")
        noise = torch.randn(shape, dtype=working_dtype(dtype), device=device, generator=generator)
        point = self._from_noise(off_mps(noise)).to(noise.device, dtype)
        return geoopt.ManifoldTensor(point.contiguous(), manifold=self)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        raise NotImplementedError(f"{self.name} has no exact geodesic: take a step with `retr`")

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

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self.projx(noise)

    def _takes(self, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point or (
            dtype in (torch.complex64, torch.complex128) and self.takes_complex
        )

    def _dtype_remedy(self) -> str:
        if self.takes_complex:
            return "use a floating-point type, complex64 or complex128"
        return f"{self.name} needs a real floating-point type"

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        x, wide = widest(x.detach()), widest(u.detach())
        error = self._length(wide - self.proju(x.clone(), wide.clone()))
        if (error <= atol + (rtol + rounding_allowance(u)) * self._length(wide)).all():
            return True, None
        return False, f"u is {error.max():.1e} from the tangent space: `manifold.proju(x, u)` is in it"

    def _length(self, u: Tensor) -> Tensor:
        return torch.linalg.vector_norm(u.unsqueeze(-1), dim=tuple(range(-self.ndim - 1, 0)))

    def _stacking_key(self) -> Hashable:
        """Equal for manifolds whose points may step as one batch. A user's class may hide state: None."""
        if not type(self).__module__.startswith("quotorch.") or any(map(callable, vars(self).values())):
            return None
        options = [(name, value) for name, value in vars(self).items() if not name.startswith("_")]
        tensors = tuple(map(id, (*self.parameters(), *self.buffers())))
        keys = [
            (name, value if isinstance(value, str | int | float) else id(value)) for name, value in options
        ]
        return type(self).__qualname__, tuple(keys), tensors

    def _is_reflection(self, x: Tensor) -> bool:
        """Whether the nearest point to `x` reverses one of its directions."""
        return False


class EmbeddedManifold(Manifold):
    """The base for a manifold of your own, in the metric Re⟨ξ, ζ⟩ of the real or complex space around it.

    Define `projx(x)`, the nearest point, and `proju(x, u)`, the orthogonal projection onto the tangent space.
    Set `ndim` to the number of a point's dimensions, which is 2 by default; any before those are a batch.
    The metric, the gradient, the retraction `projx(x + u)`, the transport and the checks follow.
    """

    takes_complex = True

    @in_working_precision
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        products = (u.conj() * (u if v is None else v)).real
        products = products.expand(torch.broadcast_shapes(products.shape, x.shape))
        return products.sum(tuple(range(-self.ndim, 0)), keepdim=keepdim) if self.ndim else products

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.projx(x + u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(y, v)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        wide = x.detach().to(working_dtype(x.dtype))
        try:
            error = (self.projx(wide.clone()) - wide).abs()
        except ValueError as refusal:
            return False, str(refusal)
        if (error <= atol + (rtol + rounding_allowance(x)) * wide.abs()).all():
            return True, None
        return False, f"`x` is {error.max():.1e} from its nearest point, which `manifold.projx(x)` gives"


class _Switch(threading.local):
    is_on = False


_TOTAL_SPACE = _Switch()


@contextlib.contextmanager
def total_space(is_on: bool = True) -> Iterator[None]:
    before, _TOTAL_SPACE.is_on = _TOTAL_SPACE.is_on, is_on
    try:
        yield
    finally:
        _TOTAL_SPACE.is_on = before


class QuotientManifold(Manifold):
    """An open set of matrices, divided by a group. Horizontal vectors stand for the tangent vectors.

    It is given by its metric, its vertical part, and the change of representative. Near the set's edge the
    exact gradient and projection explode, so steps follow `damped_inverse_metric` and project nothing. Within
    `total_space()` the formulas below are those of such a step, so an override that calls them stays stable.
    """

    proj_vertical: Callable[[Tensor, Tensor], Tensor]
    damped_inverse_metric: Callable[[Tensor, Tensor], Callable[[Tensor], Tensor]]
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
        return u.clone() if _TOTAL_SPACE.is_on else u - self.proj_vertical(x, u)

    @in_working_precision
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(
            x, self.damped_inverse_metric(x, u)(u) if _TOTAL_SPACE.is_on else self._times_inverse_metric(x, u)
        )

    @in_working_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return x + self.proju(x, u)

    @in_working_precision
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Align `v` with `y` and project it there, so that any matrices may stand for the two points."""
        return self.proju(y, v if _TOTAL_SPACE.is_on else self._aligned(x, y, v))


def unscaled(manifold: Any) -> Any:
    """The manifold inside any `geoopt.Scaled`. It has the same points, and another metric."""
    while isinstance(manifold, geoopt.Scaled):
        manifold = manifold.base
    return manifold


def check_point(manifold: Any, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
    """The manifold's own test. geoopt's for the hyperboloid fails on rounding away from the origin."""
    if not isinstance(unscaled(manifold), geoopt.Lorentz):
        return manifold.check_point_on_manifold(x, explain=True, atol=atol, rtol=rtol)
    if torch.allclose(manifold.projx(x).to(x.dtype), x, atol=atol, rtol=max(rtol, atol)):
        return True, None
    return False, "`x` is not on the hyperboloid: `manifold.projx(x)` moves it there"


def rounding_allowance(x: Tensor) -> float:
    """The extra tolerance that a check gives for rounding to x's dtype. 16-bit points need it to pass."""
    return 2 * torch.finfo(x.dtype).eps
