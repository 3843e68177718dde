"""A user's cost as a function of points, with its derivatives from autograd."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from quotorch.optim._solve.chart import Chart
from quotorch.optim._solve.scalars import dot, norm, norms_of, root_of_dot
from quotorch.optim._solve.variables import Space, Variable

_ROUNDINGS = 8  # the error of a cost, in units of ε times the size of its terms


class Charted:
    """A point for each variable, with its chart and the cost's derivatives there.

    Its methods take and return the long vectors that `Space` makes of all variables together.
    """

    def __init__(
        self,
        problem: "Problem",
        points: list[Tensor],
        gradients: Sequence[Tensor],
        previous: "Charted | None",
    ) -> None:
        self.problem, self.points, self.space = problem, points, problem.space
        self.gradients = gradients  # as autograd gave them, with their graph if the problem keeps it
        self.euclidean: list[Tensor] = []
        self.charts: list[Chart] = []
        for place, one in enumerate(problem.variables):
            gradient = gradients[place]
            self.euclidean.append(
                gradient := one.as_point(gradient.detach() if gradient.requires_grad else gradient)
            )
            self.charts.append(
                one.chart(one.step, points[place], gradient, previous and previous.charts[place])
            )
        self.differential = self.space.join([chart.differential for chart in self.charts])

    @cached_property
    def ascent(self) -> Tensor:
        """The preconditioned gradient."""
        return self.precondition(self.differential)

    def precondition(self, covector: Tensor) -> Tensor:
        if self.problem.preconditioner is None:
            return self.inverse_metric(covector)
        return self.tangent_(self.problem.preconditioner(self.project_covector(covector)))

    def project_covector(self, covector: Tensor) -> Tensor:
        return self._by_each_chart(covector, "project_covector")

    def tangent_(self, u: Tensor) -> Tensor:
        return self._by_each_chart(u, "tangent_")

    def inverse_metric(self, covector: Tensor) -> Tensor:
        return self._by_each_chart(covector, "precondition") if self.problem.has_metric else covector

    def _by_each_chart(self, u: Tensor, method: str) -> Tensor:
        pieces = self.space.split(u)
        for place, chart in enumerate(self.charts):
            pieces[place] = getattr(chart, method)(pieces[place])
        return self.space.join(pieces)

    def retract(self, u: Tensor, length: float) -> list[Tensor]:
        pieces = self.space.split(u)
        for place, chart in enumerate(self.charts):
            pieces[place] = chart.retract(pieces[place], length)
        return pieces

    def exact_hessian(self, u: Tensor) -> Tensor:
        if self.problem.graph_at is not self.points:  # there is no graph, or the parameters have moved since
            self.gradients = self.problem.differentiate(
                self.problem.call(self.points), self.points, twice=True
            )
        return self.hessian_for(self.problem.parameters, u)

    def hessian_for(self, leaves: Sequence[Tensor], u: Tensor) -> Tensor:
        """The Hessian's product, where the graph of `gradients` starts from these leaves."""
        vectors = self.space.split(u)
        changes = [chart.ambient(vector) for chart, vector in zip(self.charts, vectors, strict=True)]
        products = self.problem.euclidean_hessian(self.gradients, changes, leaves)
        parts = zip(self.charts, vectors, products, strict=True)
        return self.space.join([chart.hessian(vector, product) for chart, vector, product in parts])


class Iterate(Charted):
    """The points of one problem, with the cost's value and the figures that the solvers branch on."""

    gradient_norm: float = math.nan

    def __init__(
        self,
        problem: "Problem",
        points: list[Tensor],
        value: float,
        gradients: Sequence[Tensor],
        previous: "Iterate | None" = None,
    ) -> None:
        super().__init__(problem, points, gradients, previous)
        self.value, self.cost = value, value if problem.penalty is None else problem.last_cost
        self.hessian_failed = False

    @cached_property
    def steepness(self) -> float:
        """The length of `ascent` in the preconditioner's metric."""
        return root_of_dot(self.differential, self.ascent)

    def measure_gradient(self) -> float:
        """Set `gradient_norm`, which a trial step lacks. It is in the manifolds' own metric."""
        if math.isnan(self.gradient_norm):
            self.gradient_norm = root_of_dot(self.differential, self.inverse_metric(self.differential))
        return self.gradient_norm

    @cached_property
    def gradient_rounding(self) -> float:
        """The share of `differential` that is rounding error.

        That is large when projection removes nearly all of the Euclidean gradient.
        """
        projected, *euclidean = norms_of([self.differential, *(chart.euclidean for chart in self.charts)])
        return 4 * self.problem.eps * math.hypot(*euclidean) / (projected or 1.0)

    @cached_property
    def size(self) -> float:
        return math.hypot(*norms_of([chart.extent() for chart in self.charts]))

    @cached_property
    def rounding(self) -> float:
        """The error of `value`: from rounding the cost, and from rounding the point."""
        terms = sum(norms_of(list(map(torch.mul, self.points, self.euclidean))))
        return _ROUNDINGS * self.problem.eps * (abs(self.value) + terms)

    @property
    def noise(self) -> float:
        """The change in cost that solvers put down to rounding."""
        return max(self.rounding, self.problem.least_noise)

    def slope(self, u: Tensor) -> float:
        return dot(self.differential, u)

    def steepest_descent(self) -> Tensor:
        """A direction of length one in the preconditioner's metric."""
        return self.tangent_(self.ascent / -self.steepness)

    def step(self, u: Tensor, length: float) -> "Iterate | None":
        """The iterate at the end of the step length · u, or None where the cost is not finite."""
        if not length < self.problem.longest:
            return None
        return self.problem.evaluate(self.retract(u, length), self)

    def hessian(self, u: Tensor) -> Tensor:
        """The Hessian's product with a tangent vector, as a covector: by autograd, or else by differences."""
        return self.hessian_and_curvature(u)[0]

    def hessian_and_curvature(self, u: Tensor) -> tuple[Tensor, float]:
        """Hu, and u·Hu."""
        if self.problem.has_second_derivatives and not self.hessian_failed:
            try:
                product = self.exact_hessian(u)
                if math.isfinite(curvature := dot(u, product)) or product.isfinite().all():
                    return product, curvature
                self.hessian_failed = True  # only here, as at a repeated eigenvalue
            except RuntimeError:
                self.problem.has_second_derivatives = self.problem.second_order = False
        length = math.sqrt(self.problem.eps) * (self.size or 1.0) / (norm(u) or 1.0)
        for signed in (length, -length):
            if (end := self.step(u, signed)) is not None:
                product = self.project_covector(end.differential - self.differential) / signed
                return product, dot(u, product)
        return torch.zeros_like(u), 0.0


class Problem:
    """Evaluates the cost at given points by writing them into the parameters, and remembers the best one.

    Call its methods with grad mode off. `second_order` keeps the graph that `Iterate.hessian` needs.
    """

    def __init__(self, cost: Callable[[], Any], variables: list[Variable], *, second_order: bool) -> None:
        self.cost, self.variables, self.second_order = cost, variables, second_order
        self.space = Space(variables)
        self.parameters = [one.parameter for one in variables]
        self.narrowest = min((one.dtype for one in self.parameters), key=_digits)
        self.longest = min(torch.finfo(one.dtype).max for one in variables)
        self.evaluations = 0
        self.best_value = math.inf
        self.best_points: list[Tensor] | None = None
        self.least_noise = 0.0
        self.last_non_finite = 0  # the number of the last evaluation that was not finite
        self.held: list[Tensor] | None = None
        self.graph_at: list[Tensor] | None = None
        self.has_metric = any(one.chart.preconditions for one in variables)
        self.has_second_derivatives = True
        self.preconditioner: Callable[[Tensor], Tensor] | None = None
        self.penalty: Callable[[], Tensor] | None = None  # of the constraints. It is added to the cost.
        self.last_cost = math.nan  # without that

    @property
    def eps(self) -> float:
        return torch.finfo(self.narrowest).eps

    def note_precision(self, dtype: torch.dtype) -> None:
        """Record that some part of the cost is computed in this dtype."""
        self.narrowest = min(self.narrowest, dtype, key=_digits)

    def forget_parameters(self) -> None:
        """Record that the parameters may no longer hold the last point that was written."""
        self.held = self.graph_at = None

    def write(self, points: list[Tensor]) -> None:
        if points is not self.held:
            self.forget_parameters()  # an interrupt may leave the write half done
            for variable, x in zip(self.variables, points, strict=True):
                variable.write(x)
            self.held = points

    def call(self, points: list[Tensor]) -> Tensor:
        self.write(points)
        self.evaluations += 1
        with torch.enable_grad():
            value = self.cost()
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()):
                raise _no_real_scalar(value)
            if self.penalty is None:
                return value
            self.last_cost = value.item()
            return value + self.penalty()

    def differentiate(
        self, value: Tensor, points: list[Tensor], *, allow_unused: bool = True, twice: bool = False
    ) -> Sequence[Tensor]:
        """The gradient for each parameter.

        With `allow_unused`, a parameter that the cost does not use gets zeros. That can happen after the
        start, in another branch of the cost.
        """
        gradients: Sequence[Tensor | None] = [None] * len(points)
        twice = twice or self.second_order
        if value.requires_grad:
            gradients = torch.autograd.grad(value, self.parameters, create_graph=twice, allow_unused=True)
        self.graph_at = points if twice else None
        if not allow_unused:
            for variable, gradient in zip(self.variables, gradients, strict=True):
                if gradient is None:
                    raise ValueError(
                        f"the cost does not depend on {variable.name} as far as autograd can tell: leave it "
                        "out of params, or compute the cost from it without `.detach()`, `.data` or NumPy"
                    )
        return [
            torch.zeros_like(parameter) if gradient is None else gradient
            for parameter, gradient in zip(self.parameters, gradients, strict=True)
        ]

    def evaluate(self, points: list[Tensor], previous: Iterate | None) -> Iterate | None:
        cost = self.call(points)
        value = cost.item()
        if not math.isfinite(value):
            self.last_non_finite = self.evaluations
            return None
        if value < self.best_value:
            self.best_value, self.best_points = value, points
        return Iterate(self, points, value, self.differentiate(cost, points), previous)

    def euclidean_hessian(
        self, gradients: Sequence[Tensor], vectors: list[Tensor], leaves: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        outputs, weights = [], []
        for variable, gradient, u in zip(self.variables, gradients, vectors, strict=True):
            if gradient.requires_grad:  # a linear cost has a constant gradient, with no graph
                outputs.append(gradient)
                weights.append(variable.as_weight(u).to(gradient.dtype))
        if not outputs:
            return [torch.zeros_like(u) for u in vectors]
        products = torch.autograd.grad(
            outputs, leaves or self.parameters, weights, retain_graph=True, materialize_grads=True
        )
        return [one.as_point(product) for one, product in zip(self.variables, products, strict=True)]


def _no_real_scalar(value: object) -> ValueError:
    if not isinstance(value, Tensor):
        return ValueError(
            f"the cost returned a {type(value).__name__}: return a scalar tensor, without `.item()`"
        )
    if value.numel() != 1:
        return ValueError(
            f"the cost returned a tensor of shape {tuple(value.shape)}, which is no scalar: "
            "reduce it with `.sum()` or `.mean()`"
        )
    remedy = "return its `.real` part or its `.abs()`" if value.is_complex() else "it has no gradient"
    return ValueError(f"the cost has dtype {value.dtype}, and must be a real number: {remedy}")


def _digits(dtype: torch.dtype) -> float:
    return -torch.finfo(dtype).eps
