"""Wraps the manifold under test: it calls the manifold's methods safely, and draws vectors to try them on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import geoopt
import torch
from torch import Tensor

from quotorch._geometry.manifold import unscaled
from quotorch._torch.precision import widest
from quotorch.verify._check import FaultError, Measure, SkipError, describe


class MissingError(FaultError):
    """The manifold does not implement a method."""


def size(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(widest(x.detach())))


def dot(u: Tensor, v: Tensor) -> float:
    return float((widest(u).conj() * widest(v)).real.sum())


def gap(a: Tensor, b: Tensor) -> float:
    """‖a − b‖, relative to the larger of the two."""
    return size(a - b) / (max(size(a), size(b)) or 1.0)


def pairings(form: Callable[[Tensor, Tensor], float], us: Sequence[Tensor], vs: Sequence[Tensor]) -> Tensor:
    """A bilinear form on every pair. One value may be near zero by chance; the whole matrix is not."""
    return torch.tensor([[form(u, v) for v in vs] for u in us], dtype=torch.float64, device="cpu")


def noise_like(x: Tensor) -> Tensor:
    """A random ambient vector of length 1."""
    noise = torch.randn(x.shape, dtype=x.dtype, device=x.device)
    return noise / size(noise)


class Probe:
    def __init__(self, manifold: geoopt.Manifold, tolerance: float) -> None:
        self.manifold = manifold
        self.tolerance = tolerance

    def attempt(self, method: str, *args: Any, **options: Any) -> Any:
        """Call a method on copies, as some write into their arguments, and name it in any error."""
        copies = [one.clone() if isinstance(one, Tensor) else one for one in args]
        try:
            return getattr(self.manifold, method)(*copies, **options)
        except NotImplementedError as error:
            raise MissingError(f"`{method}` raised {describe(error)}") from error
        except Exception as error:
            raise FaultError(f"`{method}` raised {describe(error)}") from error

    def call(self, method: str, x: Tensor, *args: Tensor) -> Tensor:
        """Call a method that returns a point or a vector, and check its result."""
        return checked(method, self.attempt(method, x, *args), x)

    def inner(self, x: Tensor, *vectors: Tensor) -> float:
        """The metric, summed over the batch: that of the product manifold."""
        total = widest(self._inner(x, *vectors)).sum()
        if total.is_complex():
            raise FaultError("`inner` gave a complex number: a metric is its real part")
        value = float(total)
        if not math.isfinite(value):
            raise FaultError("`inner` gave NaN or infinity")
        return value

    def _inner(self, x: Tensor, *vectors: Tensor) -> Tensor:
        # Without `keepdim`, geoopt's Poincaré ball pairs each point's factor with every other's vectors.
        options = {"keepdim": True} if isinstance(unscaled(self.manifold), geoopt.Stereographic) else {}
        return self.attempt("inner", x, *vectors, **options)

    def metric(self, x: Tensor) -> Callable[[Tensor, Tensor], float]:
        return lambda u, v: self.inner(x, u, v)

    def tangent(self, x: Tensor) -> Tensor:
        """A random tangent vector of ambient length 1."""
        for _ in range(3):
            u = self.call("proju", x, noise_like(x))
            if size(u) > 1e-3 / math.sqrt(x.numel()):
                u = self.call("proju", x, u / size(u))  # dividing enlarged the rounding error too
                return u / (size(u) or 1.0)
        raise SkipError("`proju` leaves no direction to move in")

    def step(self, x: Tensor, direction: Tensor | None = None) -> Tensor:
        """A moderate step: no longer than 1/2 in the metric, nor than ‖x‖/2."""
        u = self.tangent(x) if direction is None else direction / size(direction)
        return u / (2 * max(1 / (size(x) or 1.0), math.sqrt(abs(self.inner(x, u, u)))))

    def off_manifold(self, x: Tensor) -> Measure:
        """How far `x` is from the manifold, by the manifold's own test and by `projx`.

        Both are asked, because either may be a stub that accepts anything.
        """
        own = self._least_tolerance("check_point_on_manifold", x)
        moved = gap(self.call("projx", x), x)
        if moved <= own.residual:
            return own
        return Measure(moved, "`projx` moves the point" if moved > self.tolerance else "")

    def off_tangent(self, x: Tensor, u: Tensor) -> Measure:
        """How far `u`, of length about 1, is from the tangent space, by the manifold's test and by `proju`.

        `proju` counts only if it really is a projection.
        """
        own = self._least_tolerance("check_vector_on_tangent", x, u, ok_point=True)
        projected = self.call("proju", x, u)
        moved = size(projected - u)
        if moved <= own.residual or size(self.call("proju", x, projected) - projected) > moved / 100:
            return own
        return Measure(moved, "`proju` moves the vector" if moved > self.tolerance else "")

    def _least_tolerance(self, method: str, x: Tensor, *vector: Tensor, **options: bool) -> Measure:
        """The least tolerance at which a geoopt test passes. It says only yes or no, so this bisects."""

        def verdict(tolerance: float) -> tuple[bool, str | None]:
            return self.attempt(method, x, *vector, explain=True, atol=tolerance, rtol=tolerance, **options)

        ok, reason = verdict(self.tolerance)
        low, high = (torch.finfo(x.dtype).eps, self.tolerance) if ok else (self.tolerance, 1e3)
        if not ok and not verdict(high)[0]:
            raise FaultError(" ".join(str(reason).split()))
        while high > 1.2 * low:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if verdict(middle)[0] else (middle, high)
        return Measure(high, "" if ok else " ".join(str(reason).split()))


def checked(method: str, result: Any, like: Tensor) -> Tensor:
    if not isinstance(result, Tensor):
        raise FaultError(f"`{method}` gave {type(result).__name__}, not a tensor")
    if result.shape != like.shape or result.dtype != like.dtype:
        got, wanted = (f"{one.dtype} of shape {tuple(one.shape)}" for one in (result, like))
        raise FaultError(f"`{method}` gave {got}, not {wanted}")
    if not result.isfinite().all():
        raise FaultError(f"`{method}` gave NaN or infinity")
    return result.detach().as_subclass(Tensor)


def name_of(manifold: geoopt.Manifold) -> str:
    """The manifold's name and options. geoopt's own repr fails for a manifold that sets no `name`."""
    name, options = manifold.name or type(manifold).__name__, manifold.extra_repr()
    return f"{name}({options})" if options else name
