"""What a manifold may offer the optimizers and the verifier, beyond geoopt's interface.

Every offer is optional. Each is a Protocol, with a function that tells whether a manifold makes it. These
functions stand in for `isinstance`, which is slow on a Protocol, and which `torch.compile` may not trace.

They look at the manifold's *class*. geoopt's `Scaled` forwards attributes to the manifold that it wraps, but
it has another metric, so the fast paths of that manifold would be wrong for it. Pass `forwarded=True` where
the metric does not matter.
"""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeGuard

import geoopt
from torch import Tensor


class Stepper(Protocol):
    """The geometry of one optimizer step from a point x. It works in place.

    If the manifold's transport is a projection, a stepper may leave gradients and carried vectors
    unprojected. The optimizers call `project_` on every sum of them before they step along it.
    """

    def gradient(self, euclidean: Tensor, *, decay: float = 0.0, projected: bool = False) -> Tensor:
        """A vector that `project_` turns into the Riemannian gradient, with weight decay added.

        With `projected`, it turns into the projected Euclidean gradient. It may be `euclidean` itself.
        """

    def project_(self, u: Tensor) -> Tensor:
        """Make a sum of gradients and carried vectors tangent, in place."""

    def mean_square(self, u: Tensor) -> Tensor:
        """The second moment that Adam and RMSprop track. It broadcasts against `u`."""

    def move_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        """Retract x along length · direction, and carry the other vectors to the new point, all in place."""


class FreeStepper(Stepper, Protocol):
    """A stepper of a quotient whose points may move in any direction of the ambient space."""

    def free_gradient(self, euclidean: Tensor, *, decay: float = 0.0) -> Tensor:
        """The metric's gradient, possibly damped, with weight decay added. It may be `euclidean` itself.

        The optimizers follow this gradient in place of `gradient`, and then never call `project_`.
        """


class RememberingStepper(Stepper, Protocol):
    """A stepper that keeps something from one step to the next."""

    def remember_in(self, entry: Callable[[str, Tensor], Tensor]) -> None:
        """`entry(name, like)` gives a tensor of the optimizer's state, shaped `like`, zero at first."""


class Chart(Protocol):
    """The geometry that `minimize` needs at one point x, in the ambient space's coordinates.

    A *covector*, such as the Euclidean gradient, acts on a tangent vector by the plain dot product, whatever
    the metric. The metric enters only as a preconditioner, which turns covectors into vectors.

    Attributes:
        preconditions: False if the metric is the dot product. Then `precondition` changes nothing, and
            `gradient` gives `differential`.
        differential: The gradient as a covector, without its part that is zero on every tangent vector.
    """

    preconditions: bool
    differential: Tensor

    def precondition(self, covector: Tensor) -> Tensor:
        """The vector that the metric pairs with `covector`. It may need `tangent_`, or be the argument."""

    def gradient(self) -> Tensor:
        """The Riemannian gradient."""

    def tangent_(self, u: Tensor) -> Tensor:
        """The tangent part of `u`. It may overwrite `u`."""

    def retract(self, u: Tensor, length: float) -> Tensor:
        """The point at the end of the step length · u, as a new tensor."""

    def hessian(self, u: Tensor, euclidean_product: Tensor) -> Tensor:
        """The derivative of `differential` along the tangent `u`, given that of the Euclidean gradient."""


class HasStepper(Protocol):
    def stepper(self, x: Tensor) -> Stepper:
        """A fast path for one optimizer step from `x`, which it moves in place."""


class HasChart(Protocol):
    def _chart(self, x: Tensor, euclidean: Tensor, previous: Any) -> Chart:
        """A fast path for `minimize` at `x`, where the cost has the gradient `euclidean`.

        `previous` is the chart from which a step led to `x`, or None at the start.
        """


class HasLikeness(Protocol):
    def likeness(self) -> Hashable:
        """A key that is equal for manifolds whose points can be stacked and step as one batch, or None."""


class HasBlend(Protocol):
    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        """The point that stands for (1 − weight)·x + weight·y in a running average."""


class HasVertical(Protocol):
    def proj_vertical(self, x: Tensor, u: Tensor) -> Tensor:
        """The part of `u` that only changes the representative `x` of a quotient's point."""


class WeightLayout(Protocol):
    """A manifold of layer weights, which are points of the manifold `base` in another shape."""

    base: geoopt.Manifold

    def to_matrix(self, weight: Tensor) -> Tensor:
        """The weight as a point of `base`."""

    def from_matrix(self, matrix: Tensor) -> Tensor:
        """A point of `base` in the weight's shape."""


def has_stepper(manifold: object, *, forwarded: bool = False) -> TypeGuard[HasStepper]:
    return hasattr(manifold if forwarded else type(manifold), "stepper")


def has_free_gradient(stepper: object) -> TypeGuard[FreeStepper]:
    return hasattr(stepper, "free_gradient")


def remembers(stepper: object) -> TypeGuard[RememberingStepper]:
    return hasattr(stepper, "remember_in")


def has_chart(manifold: object) -> TypeGuard[HasChart]:
    return hasattr(type(manifold), "_chart")


def has_blend(manifold: object) -> TypeGuard[HasBlend]:
    return hasattr(type(manifold), "blend")


def has_likeness(manifold: object) -> TypeGuard[HasLikeness]:
    return hasattr(type(manifold), "likeness")


def has_vertical(manifold: object, *, forwarded: bool = False) -> TypeGuard[HasVertical]:
    return hasattr(manifold if forwarded else type(manifold), "proj_vertical")


def has_layout(manifold: object, *, forwarded: bool = False) -> TypeGuard[WeightLayout]:
    return hasattr(manifold if forwarded else type(manifold), "to_matrix")


def layout_and_base(manifold: geoopt.Manifold) -> tuple[WeightLayout | None, geoopt.Manifold]:
    """A weight's layout, if it has one, and the manifold that holds its geometry."""
    return (manifold, manifold.base) if has_layout(manifold) else (None, manifold)
