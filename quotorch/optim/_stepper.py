"""The geometry that one update needs, from a manifold's own fast path or from geoopt's interface."""

from typing import Protocol

import geoopt
from torch import Tensor


class Stepper(Protocol):
    """What a manifold's optional ``stepper(x)`` method returns. It serves one step from ``x``.

    Where transport is projection, a stepper may leave gradients and carried vectors as they are:
    the update calls `project_` on every sum of them before it uses that as a direction.
    """

    def gradient(self, euclidean: Tensor, *, decay: float = 0.0, projected: bool = False) -> Tensor:
        """What `project_` makes the Riemannian gradient, with weight decay. It may be the argument itself."""

    def project_(self, u: Tensor) -> Tensor:
        """Make a sum of gradients and carried vectors tangent, in place."""

    def mean_square(self, u: Tensor) -> Tensor:
        """The second moment that adaptive methods track. It broadcasts against ``u``."""

    def move_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        """Retract x along length · direction, in place, and take ``carried`` along."""


class FreeStepper(Stepper, Protocol):
    """A stepper of a quotient whose points may move in any direction of the ambient space."""

    def free_gradient(self, euclidean: Tensor, *, decay: float = 0.0) -> Tensor:
        """The metric's gradient, damped or not, with weight decay. It may be the argument itself.

        An update that follows it never calls `project_`.
        """


class _Unprojected:
    """A `FreeStepper` as the updates use it."""

    def __init__(self, stepper: FreeStepper) -> None:
        self.stepper = stepper

    def gradient(self, euclidean: Tensor, *, decay: float = 0.0, projected: bool = False) -> Tensor:
        if projected:
            return self.stepper.gradient(euclidean, decay=decay, projected=True)
        return self.stepper.free_gradient(euclidean, decay=decay)

    def project_(self, u: Tensor) -> Tensor:
        return u

    def mean_square(self, u: Tensor) -> Tensor:
        return self.stepper.mean_square(u)

    def move_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        self.stepper.move_(direction, length, *carried)


class GeooptStepper:
    """Any geoopt manifold. Vectors are transported as the point moves, so they stay tangent."""

    def __init__(self, manifold: geoopt.Manifold, x: Tensor) -> None:
        self.manifold = manifold
        self.x = x

    def gradient(self, euclidean: Tensor, *, decay: float = 0.0, projected: bool = False) -> Tensor:
        convert = self.manifold.proju if projected else self.manifold.egrad2rgrad
        # Always a copy: some manifolds write into their argument.
        return convert(self.x, euclidean.add(self.x, alpha=decay))

    def project_(self, u: Tensor) -> Tensor:
        return u

    def mean_square(self, u: Tensor) -> Tensor:
        return self.manifold.component_inner(self.x, u)

    def move_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        step = direction * length
        y = None
        for vector in carried:
            y, moved = self.manifold.retr_transp(self.x, step, vector)
            vector.copy_(moved)
        self.x.copy_(self.manifold.retr(self.x, step) if y is None else y)


def stepper_at(manifold: geoopt.Manifold, x: Tensor, *, projected: bool = False) -> Stepper:
    """With ``projected``, for the paper's printed update, which projects even where it need not."""
    # Looked up on the class: geoopt's Scaled forwards attributes to its base, whose metric is not its own.
    if not hasattr(type(manifold), "stepper"):
        return GeooptStepper(manifold, x)
    stepper = manifold.stepper(x)
    return _Unprojected(stepper) if hasattr(stepper, "free_gradient") and not projected else stepper
