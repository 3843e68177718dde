"""k independent problems as one: a vector is a matrix with a row for each, and a number is a (k, 1) column.

Nothing here branches on one problem's values, or sums over the problems. So a NaN stays in its own row.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from quotorch._torch.precision import widest
from quotorch.optim._solve.chart import Chart, QuotientChart
from quotorch.optim._solve.problem import _ROUNDINGS, Charted, Problem
from quotorch.optim._solve.variables import Space, Variable


class Rows(Space):
    """A row is one problem's long vector. It is in float64, in which no square of a float32 overflows."""

    def __init__(self, variables: Sequence[Variable], count: int) -> None:
        super().__init__(variables)
        self.count, self.sizes = count, [size // count for size in self.sizes]
        self.dtype = widest(torch.empty(0, device=self.device)).dtype

    def join(self, vectors: Sequence[Tensor]) -> Tensor:
        pieces = []
        for variable, vector in zip(self.variables, vectors, strict=True):
            weight = variable.as_weight(vector)
            weight = torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight
            pieces.append(weight.reshape(self.count, -1).to(self.device, self.dtype))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)

    def split(self, joined: Tensor) -> list[Tensor]:
        return self.as_points(self.weights(joined))

    def as_points(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return [one.as_point(weight) for one, weight in zip(self.variables, weights, strict=True)]

    def weights(self, joined: Tensor) -> list[Tensor]:
        """The rows as a tensor in each parameter's shape."""
        weights = []
        for variable, piece in zip(self.variables, joined.split(self.sizes, 1), strict=True):
            like = variable.parameter
            piece = torch.complex(piece[:, ::2], piece[:, 1::2]) if like.is_complex() else piece
            weights.append(piece.to(like.device, variable.dtype).reshape(like.shape))
        return weights

    def noise(self, seed: int) -> Tensor:
        """The same for each problem, so that its place in the batch does not matter."""
        return super().noise(seed).repeat(self.count, 1)

    def norms_by_variable(self, joined: Tensor) -> Tensor:
        return torch.cat([norms(piece) for piece in joined.split(self.sizes, 1)], 1)


class Batch(Problem):
    """A cost with a value for each of `count` problems. `quotient_chart` takes `QuotientChart`'s place."""

    space: Rows

    def __init__(
        self, cost: Callable[[], Any], variables: list[Variable], count: int, quotient_chart: type[Chart]
    ) -> None:
        super().__init__(cost, [copy.copy(one) for one in variables], second_order=False)
        self.space = Rows(self.variables, count)
        for one in self.variables:
            one.chart = quotient_chart if issubclass(one.chart, QuotientChart) else one.chart

    def costs(self, points: list[Tensor]) -> Tensor:
        """The cost of each problem, as a column with its graph."""
        with torch.no_grad():
            self.write(points)
        self.evaluations += 1
        with torch.enable_grad():
            costs, count = self.cost(), self.space.count
            if not (isinstance(costs, Tensor) and costs.shape == (count,) and costs.is_floating_point()):
                raise ValueError(
                    f"the cost returned {_described(costs)}, and must return a real tensor of shape "
                    f"({count},), with a value for each problem: sum over every dimension but the first"
                )
            self.cost_dtype = costs.dtype
            return costs.unsqueeze(1)

    def call(self, points: list[Tensor]) -> Tensor:
        with torch.enable_grad():
            return self.costs(points).sum()

    def values(self, x: Tensor) -> Tensor:
        return self.costs(self.space.split(x)).detach().to(x)

    def iterates(
        self, x: Tensor, previous: "Iterates | None" = None, *, allow_unused: bool = True
    ) -> "Iterates":
        """Where a problem's cost or gradient is not finite, its gradient is zero and `is_finite` is false."""
        points = self.space.split(x)
        with torch.enable_grad():
            costs = self.costs(points)
            gradients = self.differentiate(costs.sum(), points, allow_unused=allow_unused)
        value, gradient = costs.detach().to(x), self.space.join(self.space.as_points(gradients))
        value = value.where(value.isinf() | all_finite(gradient), math.nan)
        return Iterates(self, x, value, gradient.where(value.isfinite(), 0), previous)


class Iterates(Charted):
    """The points `x` of all problems, with each one's `value` and Euclidean `gradient`."""

    problem: Batch
    space: Rows

    def __init__(
        self, problem: Batch, x: Tensor, value: Tensor, gradient: Tensor, previous: "Iterates | None" = None
    ) -> None:
        super().__init__(problem, problem.space.split(x), problem.space.weights(gradient), previous)
        self.x, self.value, self.gradient, self.is_finite = x, value, gradient, value.isfinite()

    @cached_property
    def gradient_norm(self) -> Tensor:
        return dots(self.differential, self.ascent).abs().sqrt()

    @cached_property
    def extent(self) -> Tensor:
        return self.space.join([chart.extent() for chart in self.charts])

    @cached_property
    def size(self) -> Tensor:
        """The point's length, or 1 for a point at zero."""
        return or_one(norms(self.extent))

    @cached_property
    def rounding(self) -> Tensor:
        """The error of `value`: from rounding the cost, and from rounding the point."""
        return _ROUNDINGS * self.problem.eps * (self.value.abs() + norms(self.x * self.gradient))

    @cached_property
    def gradient_rounding(self) -> Tensor:
        """The share of `differential` that is rounding error."""
        euclidean = self.space.join([chart.euclidean for chart in self.charts])
        return 4 * self.problem.eps * norms(euclidean) / or_one(norms(self.differential))

    def slope(self, u: Tensor) -> Tensor:
        return dots(self.differential, u)

    def scaled(self, u: Tensor, share: float) -> Tensor:
        """`u`, with this share of the point's size as its length."""
        return u * (share * self.size / or_one(norms(u)))

    def random_step(self, share: float, seed: int) -> Tensor:
        return self.scaled(self.tangent_(self.space.noise(seed)), share)

    def moved(self, u: Tensor, which: Tensor) -> Tensor:
        """The points after the steps `u`. Only the problems `which` move, and only to finite points."""
        which = which & (norms(u) < math.sqrt(self.problem.longest))
        ends = self.space.join(self.retract(u.where(which, 0), 1.0))
        return ends.where(which & all_finite(ends), self.x)

    def step(self, u: Tensor, which: Tensor) -> "Iterates":
        return self.problem.iterates(self.moved(u, which), self)

    def replaced(self, which: Tensor, other: "Iterates") -> "Iterates":
        """These iterates, with the problems `which` taken from `other`."""
        x, value = other.x.where(which, self.x), other.value.where(which, self.value)
        return Iterates(self.problem, x, value, other.gradient.where(which, self.gradient), self)

    def vertical_slopes(self, noise: Tensor | float = 0.0) -> Iterator[tuple[Variable, Tensor]]:
        """For each variable on a quotient, the problems whose cost has a slope along a vertical vector."""
        share = max(1e-6, self.problem.eps**0.5)
        for one, x, gradient in zip(self.problem.variables, self.points, self.euclidean, strict=True):
            if hasattr(one.manifold, "proj_vertical"):
                rows = Rows([one], self.space.count)
                u, covector = rows.join([one.manifold.proj_vertical(x, gradient)]), rows.join([gradient])
                yield one, dots(u, covector).abs() > (share * norms(covector) + noise) * norms(u)

    def hessian(self, u: Tensor, which: Tensor) -> Tensor:
        """The Hessian's products for the problems `which`: by autograd, or else by differences."""
        product = torch.full_like(u, math.nan)
        if self.problem.has_second_derivatives:
            try:
                product = self.exact_hessian(u)
            except RuntimeError:
                self.problem.has_second_derivatives = False
        is_missing = which & ~all_finite(product)
        if not is_missing.any():
            return product
        length = math.sqrt(self.problem.eps) * self.size / or_one(norms(u))
        end = self.step(u * length, is_missing)
        difference = self.project_covector(end.differential - self.differential) / length
        return difference.where(end.is_finite, 0).where(is_missing, product)


def dots(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(1, keepdim=True)


def norms(u: Tensor) -> Tensor:
    return torch.linalg.vector_norm(u, dim=1, keepdim=True)


def all_finite(u: Tensor) -> Tensor:
    return (u * 0).sum(1, keepdim=True) == 0


def or_one(sizes: Tensor) -> Tensor:
    return sizes.where(sizes > 0, 1.0)


def with_stand_ins(x: Tensor, is_good: Tensor) -> Tensor:
    """`x`, with the first good row in place of each bad one."""
    return x.where(is_good, x.index_select(0, is_good.int().argmax(0)))


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)} and dtype {value.dtype}"
    return f"a {type(value).__name__}"
