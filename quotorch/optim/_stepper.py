"""Chooses the `Stepper` for a point: the manifold's own, or else one built on geoopt's interface."""

import geoopt
from torch import Tensor

from quotorch._protocols import FreeStepper, Stepper, has_free_gradient, has_stepper


class _Unprojected:
    """Makes an update follow a `FreeStepper`'s free gradient, and skip every projection."""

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
    """A `Stepper` for any geoopt manifold. It transports vectors as the point moves, so they stay tangent."""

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
    """The stepper for `x`. With `projected`, it projects even on a manifold that offers a free gradient."""
    if not has_stepper(manifold):
        return GeooptStepper(manifold, x)
    stepper = manifold.stepper(x)
    return _Unprojected(stepper) if not projected and has_free_gradient(stepper) else stepper
