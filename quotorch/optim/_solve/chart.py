"""The geometry that the solvers need at one point x, as it follows from the manifold's formulas.

A chart works in the ambient space's coordinates. A *covector*, such as the Euclidean gradient, acts on a
tangent vector by the plain dot product, and the metric enters only as a preconditioner, which turns covectors
into vectors. So one solver serves every manifold, and no vector is ever transported.
"""

import math
from typing import Any

import geoopt
import torch
from torch import Tensor

from quotorch._geometry.manifold import EmbeddedManifold, Manifold, QuotientManifold, unscaled
from quotorch._geometry.steps import inherits, step_at
from quotorch._torch.precision import widest

_RECENT = 0.25  # the last step's weight in the running geometric mean of a cost's curvature


class Chart:
    """The chart of a plain parameter.

    Attributes:
        preconditions: False if the metric is the dot product.
        differential: The gradient as a covector, without its part that is zero on every tangent vector.
    """

    preconditions = False

    def __init__(self, manifold: Any, x: Tensor, euclidean: Tensor, previous: Any) -> None:
        self.manifold, self.x, self.euclidean, self.differential = manifold, x, euclidean, euclidean

    def precondition(self, covector: Tensor) -> Tensor:
        """The vector that the metric pairs with `covector`. It may need `tangent_`, or be the argument."""
        return covector

    def gradient(self) -> Tensor:
        return self.precondition(self.differential)

    def tangent_(self, u: Tensor) -> Tensor:
        """The tangent part of `u`. It may overwrite `u`."""
        return u

    def retract(self, u: Tensor, length: float) -> Tensor:
        """The point at the end of the step length · u, as a new tensor."""
        if self.manifold is None:
            return torch.add(self.x, u, alpha=length)
        step = step_at(self.manifold, self.x.clone())
        step.retract_(u, length)
        return step.x

    def hessian(self, u: Tensor, euclidean_product: Tensor) -> Tensor:
        """The derivative of `differential` along the tangent `u`, given that of the Euclidean gradient."""
        return euclidean_product


class ManifoldChart(Chart):
    """For any geoopt manifold. Its methods are given copies, as some write into their arguments.

    With Π for `proju`, the differential is Πᵀ∇, and the Hessian is its derivative. That is the Riemannian
    Hessian if the metric is the ambient dot product. Under any other metric it differs from that by a
    multiple of the gradient, so Newton's steps converge as fast.
    """

    preconditions = True

    def __init__(self, manifold: Any, x: Tensor, euclidean: Tensor, previous: Any) -> None:
        super().__init__(manifold, x, euclidean, previous)
        self.step = step_at(manifold, x)
        self.differential = self._project_covector(euclidean)

    def precondition(self, covector: Tensor) -> Tensor:
        return self.manifold.egrad2rgrad(self.x.clone(), covector.clone()) if self.preconditions else covector

    def tangent_(self, u: Tensor) -> Tensor:
        return self.manifold.proju(self.x.clone(), u)

    def hessian(self, u: Tensor, euclidean_product: Tensor) -> Tensor:
        return self._project_covector(euclidean_product + self.step.weingarten(u, self.euclidean))

    def _project_covector(self, covector: Tensor) -> Tensor:
        """Apply Πᵀ. It differs from Π where the projection is oblique, as on the hyperboloid."""
        with torch.enable_grad():
            u = torch.zeros_like(self.x, requires_grad=True)
            return torch.autograd.grad(self.manifold.proju(self.x.clone(), u.clone()), u, covector)[0]


class EmbeddedChart(ManifoldChart):
    """Under the ambient metric, Πᵀ is Π, and there is nothing to precondition."""

    preconditions = False

    def tangent_(self, u: Tensor) -> Tensor:
        return self.step.project_(u)

    def _project_covector(self, covector: Tensor) -> Tensor:
        return self.step.project_(covector.clone())


class QuotientChart(Chart):
    """As in the optimizers, nothing is projected. The cost's curvature is measured along the steps taken.

    So scaling the cost changes no step.
    """

    preconditions = True

    def __init__(self, manifold: Any, x: Tensor, euclidean: Tensor, previous: "QuotientChart | None") -> None:
        super().__init__(manifold, x, euclidean, previous)
        self._inverse_metric = manifold.damped_inverse_metric(x, euclidean)
        self.curvature: float
        if previous is None:  # as if a step had led here from zero
            self.curvature = self._measured_curvature(x, euclidean) or 1.0
        else:
            latest = self._measured_curvature(x - previous.x, euclidean - previous.euclidean)
            self.curvature = previous.curvature ** (1 - _RECENT) * (latest or previous.curvature) ** _RECENT

    def precondition(self, covector: Tensor) -> Tensor:
        return self._inverse_metric(covector, self.curvature)

    def gradient(self) -> Tensor:
        """Damped as in the optimizers. The exact one would not vanish at a best point of lower rank."""
        return self._inverse_metric(self.euclidean, 1.0)

    def retract(self, u: Tensor, length: float) -> Tensor:
        return self.manifold._with_full_rank(super().retract(u, length))

    def _measured_curvature(self, step: Tensor, change: Tensor) -> float | None:
        scaled = self.manifold._times_metric(widest(self.x), widest(step))
        ratio = (torch.linalg.vector_norm(widest(change)) / torch.linalg.vector_norm(scaled)).item()
        return ratio if 0 < ratio < math.inf else None


def chart_kind(manifold: geoopt.Manifold | None) -> type[Chart]:
    if isinstance(manifold, Manifold) and inherits(manifold, EmbeddedManifold, "egrad2rgrad"):
        return EmbeddedChart
    if isinstance(manifold, Manifold) and inherits(manifold, QuotientManifold, "egrad2rgrad", "proju"):
        return QuotientChart
    return Chart if manifold is None else ManifoldChart


def with_true_retraction(manifold: geoopt.Manifold | None) -> geoopt.Manifold | None:
    """Replace a geoopt manifold whose `retr` does not start along the given vector, as line searches need.

    `Scaled` divides a step by its scale, and `CanonicalStiefel` doubles a part of it. Each is replaced by a
    manifold with the same points.
    """
    manifold = unscaled(manifold)
    return geoopt.EuclideanStiefel() if isinstance(manifold, geoopt.CanonicalStiefel) else manifold
