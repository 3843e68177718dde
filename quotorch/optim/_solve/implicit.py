"""Gradients through a minimum, by the implicit function theorem.

At a minimum the Riemannian gradient g(x, θ) is zero, so dx/dθ = −H⁻¹·∂g/∂θ. So the solution is made a
function of the cost's gradient, whose graph leads to θ, and its backward pass is one solve with the Hessian.
Whatever needs the cost itself is done at once, as the names that it reads may be rebound before that pass.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._geometry.parameters import manifold_of
from quotorch._torch.precision import no_autocast
from quotorch.optim._solve.batch import Batch, Iterates, all_finite, dots, norms, with_stand_ins
from quotorch.optim._solve.batch_second_order import Solve, size_along, solve
from quotorch.optim._solve.chart import HorizontalChart
from quotorch.optim._solve.problem import Problem
from quotorch.optim._solve.recording import Recorded
from quotorch.optim._solve.variables import Variable

_FAULTS = {
    "unsolved": 'the solve did not converge, and ended as "{status}"',
    "loose": "the solve did not converge closely enough: lower any tolerance, or use float64",
    "singular": (
        "the Hessian is singular as far as {dtype} can tell, so the minimum is not isolated or has no "
        "derivative. Put a symmetry into the manifold, as Grassmann and Quotient do, or add a regularizer"
    ),
    "no Hessian": (
        "autograd's second derivative of the cost is not finite, or is not the change of its gradient. Look "
        "for a kink, a repeated eigenvalue, a `.detach()`, a cost that lacks its quotient's symmetry, or one "
        "so flat that its Hessian is singular"
    ),
    "backward": "the backward solve with the Hessian failed: scale the parameters alike, or use float64",
    "infinite": "the backward solve failed, as the loss's gradient is not finite",
    "representative": (
        "the loss depends on which representative stands for {name} on its quotient, and that is arbitrary. "
        "Compute the loss from the point itself, such as XXᵀ or LRᵀ"
    ),
}


class Implicit:
    """What `differentiable=True` adds to a solve. Make it before the solver turns autograd off."""

    has_gradient: Tensor | bool = True  # for each problem
    _backward: "_Backward | None" = None

    def __init__(self, problem: Problem, tolerance: float | None) -> None:
        self.problem, self.tolerance, self.needs_graph = problem, tolerance, torch.is_grad_enabled()

    def begin(self, starts: list[Tensor]) -> None:
        self.starts = starts
        for variable, x in zip(self.problem.variables, starts, strict=True):
            if self.needs_graph and variable.manifold is not None:
                _check_manifold(variable, x)

    def solution(self, points: list[Tensor], status: Sequence[str]) -> tuple[Tensor, ...]:
        """The parameters' values at these points, with a graph. It leaves other values in the parameters."""
        pairs = zip(self.problem.variables, points, strict=True)
        weights = [one.as_weight(x).to(one.parameter.dtype, copy=True) for one, x in pairs]
        if not self.needs_graph:
            return tuple(weights)
        batch = _as_batch(self.problem, len(status))
        is_solved = torch.from_numpy(np.array(status) == "converged").to(batch.space.device).unsqueeze(1)
        at = Recorded(batch, with_stand_ins(batch.space.join(points), is_solved), is_solved)
        faults = self._faults(at, is_solved)
        if (is_doubtful := faults["singular"] | faults["no Hessian"]).any():
            # Where r is exactly zero, autograd gives `r.abs() ** 2` and `r.norm() ** 2` no curvature.
            nearby = at.moved(at.random_step(batch.eps ** (2 / 3), seed=3), is_doubtful)
            faults = self._faults(at := Recorded(batch, nearby, is_solved), is_solved)
        self.has_gradient = ~torch.cat(list(faults.values()), 1).any(1)
        self.problem.forget_parameters()
        del batch.cost  # or the graph would hold whatever that refers to, perhaps the solution itself
        self._backward = _Backward(at, faults, status)
        with torch.enable_grad():
            return _Solution.apply(self._backward, weights, *at.gradients, *at.leaves)

    def with_graph(self, values: Tensor) -> Tensor:
        """At a minimum, the cost changes as if the point stayed (the envelope theorem)."""
        if self._backward is None:
            return values
        costs, is_unsolved = self._backward.at.costs, self._backward.faults["unsolved"]
        values = values + (costs - costs.detach()).masked_fill(is_unsolved, 0).flatten().to(values)
        values.register_hook(self._backward.check_use_of_values)
        return values

    def _faults(self, at: Recorded, which: Tensor) -> dict[str, Tensor]:
        """For each reason why a minimum may have no derivative, the problems that it holds for."""
        probe = _solve(at, noise := at.space.noise(seed=0), which)
        is_regular = which & probe.is_solved
        newton = _solve(at, -at.differential, is_regular).u
        # The true minimum lies about Newton's step away. If the weakest curvature differs there, it is no
        # more than the error of a curvature of zero. A whole step might end where autograd sees none.
        closer, weak = at.step(0.9 * newton, is_regular), at.scaled(probe.u, 1.0)
        carried = closer.tangent_(weak.clone())
        here, there = dots(weak, at.hessian(weak, which)), dots(carried, closer.hessian(carried, is_regular))
        is_singular = (probe.lowest <= probe.rounding) | (is_regular & ~((there - here).abs() <= 0.1 * here))
        least = 0.01 * torch.maximum(at.size, norms(at.space.join(self.starts)))  # for a solution at zero
        allowed = max(1e-3, at.problem.eps ** (1 / 3)) * torch.maximum(size_along(at, newton), least)
        is_checked = which & ~is_singular
        return {
            "unsolved": ~which,
            "loose": (norms(newton) > allowed) & (is_checked | (self.tolerance is not None)),
            "singular": is_singular,
            "no Hessian": _has_wrong_products(at, is_checked)
            | _has_wrong_curvature(at, weak, here, is_checked),
            "backward": ~probe.is_solved | ~_solves(at, probe.u, noise, is_regular, margin=30),
        }


class _Backward:
    def __init__(self, at: Recorded, faults: dict[str, Tensor], status: Sequence[str]) -> None:
        self.at, self.faults, self.status = at, faults, status

    def __call__(self, of_solution: Sequence[Tensor]) -> list[Tensor]:
        """The loss's gradient for the cost's gradient, given that for the solution."""
        at, space = self.at, self.at.space
        gradient = space.join(space.as_points(of_solution))
        is_used = (gradient.abs() > 0).any(1, keepdim=True)  # NaN is no use: a mask leaves 0·NaN
        for fault, which in self.faults.items():
            self._refuse(which & is_used, fault)
        self._refuse(~all_finite(gradient) & ~self.faults["unsolved"], "infinite")
        of_loss = Iterates(at.problem, at.x, at.value, gradient.where(is_used, 0))
        for variable, which in of_loss.vertical_slopes():
            self._refuse(which, "representative", name=variable.name)
        found = _solve(at, -of_loss.differential, is_used)
        self._refuse(is_used & ~_solves(at, found.u, -of_loss.differential, is_used), "backward")
        changes = [chart.ambient(u) for chart, u in zip(at.charts, space.split(found.u), strict=True)]
        return space.weights(space.join(changes))

    def check_use_of_values(self, gradient: Tensor) -> None:
        _refuse_second_derivatives()
        self._refuse(self.faults["unsolved"] & (gradient.abs() > 0).unsqueeze(1), "unsolved")

    def _refuse(self, which: Tensor, fault: str, name: str = "") -> None:
        if not which.any():
            return
        places, dtype = which.flatten().nonzero().flatten().tolist(), self.at.problem.narrowest
        reason = _FAULTS[fault].format(status=self.status[places[0]], dtype=dtype, name=name)
        if len(self.status) == 1:
            raise RuntimeError(f"the solution has no gradient: {reason}")
        others = f" and {len(places) - 1:,} more" if len(places) > 1 else ""
        remedy = ". Mask the loss by `result.converged`" if fault == "unsolved" else ""
        if fault != "unsolved" and self.faults.get(fault, ~which)[places[0]]:
            remedy = ". To leave such problems out, mask the loss by `result.has_gradient`"
        raise RuntimeError(f"the loss uses problem {places[0]}{others}, with no gradient: {reason}{remedy}")


class _Solution(torch.autograd.Function):
    """Its tensors are the cost's gradients, and then their leaves, so that it always has a graph."""

    @staticmethod
    def forward(ctx: Any, backward: _Backward, weights: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.solve = backward
        return tuple(weights)

    @staticmethod
    def backward(ctx: Any, *of_solution: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        with no_autocast(of_solution[0].device):
            return None, None, *ctx.solve(of_solution), *[None] * len(of_solution)


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("a solution has only a first derivative: leave out `create_graph=True`")


def _as_batch(problem: Problem, count: int) -> Batch:
    """The problem in the quotients' exact geometry. That of `minimize` is a batch of one."""
    cost, precondition, dtype = problem.cost, problem.preconditioner, problem.space.dtype
    batch = Batch(lambda: cost().reshape(count), problem.variables, count, HorizontalChart)
    batch.note_precision(problem.narrowest)
    if precondition is not None:
        batch.preconditioner = lambda row: precondition(row[0].to(dtype)).to(row).unsqueeze(0)
    return batch


def _solve(at: Iterates, right: Tensor, which: Tensor) -> Solve:
    return solve(at, right, which, 10 * at.problem.eps, min(50 * right.shape[1], 20_000))


def _solves(at: Iterates, u: Tensor, right: Tensor, which: Tensor, margin: float = 1) -> Tensor:
    """By the true residual, from which that of conjugate gradients drifts."""
    right = at.project_covector(at.project_covector(right))
    error = norms(at.project_covector(at.hessian(u, which) - right))
    return margin * error <= at.problem.eps**0.25 * norms(right)


def _change_of_gradient(at: Iterates, u: Tensor, length: Tensor | float, which: Tensor) -> Tensor:
    ahead, behind = at.step(u * length, which), at.step(-u * length, which)
    return (ahead.differential - behind.differential) / (2 * length)


def _has_wrong_products(at: Iterates, which: Tensor) -> Tensor:
    """Whether some entry of a random product with the Hessian matches differences over no length of step."""
    u, share = at.random_step(1.0, seed=1), at.problem.eps ** (1 / 3)
    product = at.project_covector(at.hessian(u, which))
    allowed = at.problem.eps**0.25 * product.abs().amax(1, keepdim=True) + 3 * norms(at.differential)
    for length in (share, 10 * share, share / 30, share / 1000, share / at.size):
        if not which.any():
            break
        error = _change_of_gradient(at, u, length, which) - product
        which = which & ~(error.abs().amax(1, keepdim=True) <= allowed)
    return which


def _has_wrong_curvature(at: Iterates, u: Tensor, curvature: Tensor, which: Tensor) -> Tensor:
    """A random product hides a weak direction, where differences are noisy. They count only if they agree."""
    share, errors = at.problem.eps ** (1 / 3), []
    for length in (share, 10 * share, share / 10):
        errors.append(dots(u, _change_of_gradient(at, u, length, which)) - curvature)
        which = which & (errors[-1].abs() > 0.01 * curvature)
        which = which & ((errors[-1] - errors[0]).abs() < 0.1 * errors[0].abs())
        if not which.any():
            break
    return which


def _check_manifold(variable: Variable, x: Tensor) -> None:
    manifold: Any = variable.manifold
    with torch.enable_grad():
        tensors = [manifold.projx(x.clone()), manifold.proju(x.clone(), x.clone())]
    tensors += manifold_of(variable.parameter).parameters()  # type: ignore[union-attr]
    parts = list(manifold.modules())
    if any(one.requires_grad for one in tensors) or any(
        getattr(one, "_drops_a_gradient", 0) for one in parts
    ):
        raise ValueError(
            f"the manifold of {variable.name} has tensors of its own that need a gradient, which "
            "differentiable=True cannot give: detach them, or move them into the cost"
        )
    if not hasattr(manifold, "proj_vertical") and any(hasattr(one, "proj_vertical") for one in parts):
        raise ValueError(
            f"the manifold of {variable.name} holds a quotient, and differentiable=True cannot tell there "
            "whether a loss depends on the representative: give that part a parameter of its own"
        )
