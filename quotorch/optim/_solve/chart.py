"""The geometry that the solvers need at one point x, as it follows from the manifold's formulas.

A chart works in the ambient space's coordinates. A *covector*, such as the Euclidean gradient, acts on a
tangent vector by the plain dot product, and the metric enters only as a preconditioner, which turns covectors
into vectors. So one solver serves every manifold, and no vector is ever transported.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import geoopt
import torch
from torch import Tensor

from quotorch._geometry.manifold import EmbeddedManifold, Manifold, QuotientManifold, unscaled
from quotorch._geometry.steps import FORMULAS, inherits
from quotorch._torch.precision import widest
from quotorch.manifolds._positive_definite import PositiveDefinite, kept_definite
from quotorch.optim._solve.scalars import read

_LONGEST_GEODESIC = 5.0  # a step changes an eigenvalue by e⁵ at most, so that one trial can't lose it
_RECENT = 0.25  # the last step's weight in the running geometric mean of a cost's curvature


class Chart:
    """The chart of a plain parameter.

    Attributes:
        preconditions: False if the metric is the dot product.
        has_units: False if a step is relative to the point, and so can't be compared with a point's size.
        differential: The gradient as a covector, without its part that is zero on every tangent vector.
    """

    preconditions, has_units = False, True

    def __init__(self, step: Any, x: Tensor, euclidean: Tensor, previous: Any) -> None:
        self.step, self.x, self.euclidean = step, x, euclidean
        self.differential = self.project_covector(euclidean)

    def extent(self) -> Tensor:
        """The size of the point's entries in the chart's coordinates."""
        return self.x

    def ambient(self, u: Tensor) -> Tensor:
        """The change of the parameter that the chart's vector `u` stands for."""
        return u

    def project_covector(self, covector: Tensor) -> Tensor:
        """Without the part that is zero on every tangent vector. It may be the argument."""
        return covector

    def precondition(self, covector: Tensor) -> Tensor:
        """The vector that the metric pairs with `covector`. It may need `tangent_`, or be the argument."""
        return covector

    def tangent_(self, u: Tensor) -> Tensor:
        """The tangent part of `u`. It may overwrite `u`."""
        return u

    def retract(self, u: Tensor, length: float) -> Tensor:
        """The point at the end of the step length · u, as a new tensor."""
        if self.step is None:
            return torch.add(self.x, u, alpha=length)
        return self.step.at(self.x).retract(u, length)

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

    def project_covector(self, covector: Tensor) -> Tensor:
        """Apply Πᵀ. It differs from Π where the projection is oblique, as on the hyperboloid."""
        try:
            return torch.autograd.grad(*self._projection, covector, retain_graph=True)[0]
        except RuntimeError:  # autograd can't follow `proju`, so it is taken to be orthogonal
            return self.tangent_(covector.clone())

    @cached_property
    def _projection(self) -> tuple[Tensor, Tensor]:
        """Πu with its graph, and u."""
        with torch.enable_grad():
            u = torch.zeros_like(self.x, requires_grad=True)
            return self.tangent_(u.clone()), u

    def precondition(self, covector: Tensor) -> Tensor:
        return self.step.manifold.egrad2rgrad(self.x.clone(), covector.clone())

    def tangent_(self, u: Tensor) -> Tensor:
        return self.step.manifold.proju(self.x.clone(), u)

    def hessian(self, u: Tensor, euclidean_product: Tensor) -> Tensor:
        return self.project_covector(euclidean_product + self.step.at(self.x).weingarten(u, self.euclidean))


class EmbeddedChart(ManifoldChart):
    """Under the ambient metric, Πᵀ is Π, and there is nothing to precondition."""

    preconditions = False

    def project_covector(self, covector: Tensor) -> Tensor:
        return self.step.at(self.x).project(covector)

    def precondition(self, covector: Tensor) -> Tensor:
        return covector

    def tangent_(self, u: Tensor) -> Tensor:
        return self.project_covector(u)


class WhitenedChart(Chart):
    """For positive definite matrices X = LLᵀ, whose metric changes too fast for past steps to stay of use.

    Here u stands for LuLᵀ. So the metric is the dot product everywhere (Huang, Absil and Gallivan, 2017).
    Of all factors L, it takes the one that parallel transport makes of the previous point's. A triangular one
    would turn the axes at each step, and past steps would then mislead.
    """

    has_units = False

    def __init__(self, step: Any, x: Tensor, euclidean: Tensor, previous: Any) -> None:
        self.root = torch.linalg.cholesky_ex(x).L
        if previous is not None:
            change = torch.linalg.solve_triangular(self.root, previous.root, upper=False)
            left, _, right = torch.linalg.svd(change.nan_to_num_(0, 0, 0))
            self.root = self.root @ left @ right
        super().__init__(step, x, self.root.mT @ euclidean @ self.root, previous)

    def extent(self) -> Tensor:
        return torch.full_like(self.x, self.x.shape[-1] ** -0.5)

    def ambient(self, u: Tensor) -> Tensor:
        return self.root @ u @ self.root.mT

    def project_covector(self, covector: Tensor) -> Tensor:
        return (covector + covector.mT) / 2

    def tangent_(self, u: Tensor) -> Tensor:
        return self.project_covector(u)

    def retract(self, u: Tensor, length: float) -> Tensor:
        values, vectors = torch.linalg.eigh((u * length).nan_to_num())
        half = (
            self.root
            @ vectors
            * values.clamp(-_LONGEST_GEODESIC, _LONGEST_GEODESIC).div(2).exp().unsqueeze(-2)
        )
        return kept_definite(self.tangent_(half @ half.mT))

    def hessian(self, u: Tensor, euclidean_product: Tensor) -> Tensor:
        return self.tangent_(self.root.mT @ euclidean_product @ self.root + u @ self.differential)


class QuotientChart(Chart):
    """As in the optimizers, nothing is projected, and the metric is damped.

    For a cost of LLᵀ, the gradient is SL, and the Hessian maps u to about κ·uG + Su, where κ is the cost's
    curvature. So the damping is that for the cost divided by κ, which is measured along the steps taken.
    Then scaling the cost changes no step.
    """

    preconditions = True

    def __init__(self, step: Any, x: Tensor, euclidean: Tensor, previous: "QuotientChart | None") -> None:
        super().__init__(step, x, euclidean, previous)
        self.curvature = self._next_curvature(previous)
        self._inverse_metric: Callable[[Tensor], Tensor] | None = None  # a trial step never needs it

    def precondition(self, covector: Tensor) -> Tensor:
        if self._inverse_metric is None:
            self._inverse_metric = self.step.manifold.damped_inverse_metric(
                self.x, widest(self.euclidean) / self.curvature
            )
        return self._inverse_metric(covector)

    def retract(self, u: Tensor, length: float) -> Tensor:
        return self.step.manifold._with_full_rank(super().retract(u, length))

    def _next_curvature(self, previous: "QuotientChart | None") -> float:
        if previous is None:  # as if a step had led here from zero
            return self._measured_curvature(self.x, self.euclidean) or 1.0
        latest = self._measured_curvature(self.x - previous.x, self.euclidean - previous.euclidean)
        return previous.curvature ** (1 - _RECENT) * (latest or previous.curvature) ** _RECENT

    def _measured_curvature(self, step: Tensor, change: Tensor) -> float | None:
        in_metric = self.step.manifold._times_metric(widest(self.x), widest(step))
        scaled, changed = read([torch.linalg.vector_norm(one) for one in (in_metric, widest(change))])
        ratio = changed / scaled if scaled else 0.0
        return ratio if 0 < ratio < math.inf else None


class BatchQuotientChart(QuotientChart):
    """It measures a κ for each matrix of the point, so that no problem's scale reaches another's steps."""

    curvature: Any

    def _next_curvature(self, previous: Any) -> Any:
        step, change = self.x, self.euclidean
        if previous is not None:
            step, change = step - previous.x, change - previous.euclidean
        scaled = self.step.manifold._times_metric(widest(self.x), widest(step))
        latest = torch.linalg.matrix_norm(widest(change), keepdim=True) / torch.linalg.matrix_norm(
            scaled, keepdim=True
        )
        is_measured = (latest > 0) & latest.isfinite()
        if previous is None:
            return latest.where(is_measured, 1.0)
        return (previous.curvature ** (1 - _RECENT) * latest**_RECENT).where(is_measured, previous.curvature)


class HorizontalChart(ManifoldChart):
    """A quotient's exact geometry, in which an isolated minimum has a Hessian that can be inverted.

    It is for stationary points of a cost that has the quotient's symmetry. The derivatives of such a cost
    are zero on vertical vectors already, so they are left as they are.
    """

    def __init__(self, step: Any, x: Tensor, euclidean: Tensor, previous: Any) -> None:
        self.step, self.x, self.euclidean, self.differential = step, x, euclidean, euclidean

    def precondition(self, covector: Tensor) -> Tensor:
        return self._inverse_metric(covector)

    @cached_property
    def _inverse_metric(self) -> Callable[[Tensor], Tensor]:
        return self.step.manifold.damped_inverse_metric(self.x, torch.zeros_like(self.x))

    def hessian(self, u: Tensor, euclidean_product: Tensor) -> Tensor:
        return euclidean_product


def chart_kind(manifold: geoopt.Manifold | None, *, ambient: bool) -> type[Chart]:
    """With `ambient`, the chart's vectors must be changes of the parameter itself."""
    if (
        not ambient
        and isinstance(manifold, PositiveDefinite)
        and inherits(manifold, PositiveDefinite, *FORMULAS)
    ):
        return WhitenedChart
    if isinstance(manifold, Manifold) and inherits(manifold, EmbeddedManifold, "egrad2rgrad"):
        return EmbeddedChart
    if isinstance(manifold, Manifold) and inherits(manifold, QuotientManifold, "egrad2rgrad"):
        return QuotientChart
    return Chart if manifold is None else ManifoldChart


def with_true_retraction(manifold: geoopt.Manifold | None, name: str) -> geoopt.Manifold | None:
    """Replace a geoopt manifold whose `retr` doesn't suit a line search by one with the same points.

    `Scaled` divides a step by its scale, `CanonicalStiefel` doubles a part of it, and rounding takes the
    steps of `SymmetricPositiveDefinite` out of its set.
    """
    manifold = unscaled(manifold)
    if isinstance(manifold, geoopt.BirkhoffPolytope):
        raise ValueError(
            f"{name} lies on BirkhoffPolytope, whose metric breaks down where an entry nears zero: give a "
            "plain parameter X, with `inequalities=lambda: -X`, and `equalities` for the sums of its rows "
            "and columns"
        )
    if type(manifold) is geoopt.SymmetricPositiveDefinite:
        return PositiveDefinite()
    return geoopt.EuclideanStiefel() if isinstance(manifold, geoopt.CanonicalStiefel) else manifold
