"""Equalities and inequalities, by an augmented Lagrangian around any solver (Liu and Boumal, 2020).

Each round minimizes f + Σ yᵢcᵢ + wᵢcᵢ²/2, where c is h or max(g, −y/w), and then adds w·c to the multipliers
y. The weights are wᵢ = ρ·F/sᵢ². Here F and sᵢ are how much the cost and the constraint change over random
steps of a third of the point's size, so no unit matters. ρ grows while the violation does not fall.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quotorch.optim._solve.problem import Problem, norm
from quotorch.optim._solve.run import AT_REST, Run

_PROBES = 6
_MOST_PENALTY = 1e12


class Constraints:
    def __init__(self, problem: Problem, functions: dict[str, Callable[[], Any]]) -> None:
        self.problem, self.functions = problem, functions
        self.forms: dict[str, Any] = {}  # what each function returned at the start
        self.violation = math.nan

    def solve(self, run: Run, points: list[Tensor]) -> str:
        problem, eps = self.problem, self.problem.eps
        problem.write(points)
        self.multipliers = self.weights = torch.zeros_like(self._values())
        self.is_inequality = torch.arange(len(self.weights), device=self.weights.device) >= self._equalities
        penalty, error, idle, residuals = 10 / sum(problem.space.sizes), 1.0, 0, self._values()
        while True:
            problem.penalty = None
            change, scales = self._changes(points, 1 / 3)[0].item(), 10 * self._changes(points, 1 / 30)[1:]
            self.weights, problem.penalty = penalty * change / scales.square(), self._penalty
            at_rest = min(1e-3, max(0.01 * error, 0.01 * AT_REST))
            status = run.descend(points, at_rest)
            if status == "unbounded" and penalty < _MOST_PENALTY:
                penalty *= 1000
                continue
            problem.write(points := run.at.points)
            values = self._values()
            self.violation = values.where(self.is_inequality, values.abs()).clamp_min(0).max().item()
            before, residuals = (residuals / scales).abs().max().item(), self._residuals(values)
            self.multipliers = self.multipliers + self.weights * residuals
            error, allowed = (residuals / scales).abs().max().item(), max(0.1 * AT_REST, 100 * eps)
            if run.tolerance is None:
                is_met = error <= allowed and at_rest <= max(AT_REST, 30 * eps)
                if is_met:  # one huge entry must not excuse a violation by the others
                    problem.penalty = None
                    is_met = bool(
                        (
                            residuals.abs()
                            <= 1000 * allowed * self._changes(points, 1 / 30, by_entry=True)[1:]
                        ).all()
                    )
            else:
                is_met = residuals.abs().max().item() <= run.tolerance
            if is_met or status in ("iterations", "callback", "noisy", "unbounded"):
                return status
            idle = idle + 1 if 0.9 * before < error < 1.1 * before else 0
            if penalty >= _MOST_PENALTY or (idle >= 3 and penalty * error * error > 1000):
                return "infeasible" if error > math.sqrt(eps) else "precision"
            if error > max(before / 4, 0.1 * AT_REST, 100 * eps * (run.tolerance is None)) or (idle >= 3):
                penalty *= 10

    def named_multipliers(self) -> dict[str, Any]:
        """For each kind of constraint, in the form that its function returns."""
        named, rest = {}, self.multipliers
        for name, form in self.forms.items():
            parts = []
            for like in [form] if isinstance(form, Tensor) else form:
                part, rest = rest.tensor_split([like.numel() * (1 + like.is_complex())])
                parts.append(
                    (torch.complex(part[::2], part[1::2]) if like.is_complex() else part).view(like.shape)
                )
            named[name] = parts[0] if isinstance(form, Tensor) else tuple(parts)
        return named

    def _values(self) -> Tensor:
        """All constraints as one real vector, with the equalities first."""
        pieces, self._equalities = [], 0
        for name, function in self.functions.items():
            answer = function()
            parts = answer if isinstance(answer, list | tuple) else [answer]
            if not all(
                isinstance(one, Tensor)
                and (one.is_floating_point() or (one.is_complex() and name == "equalities"))
                for one in parts
            ):
                raise ValueError(
                    f"{name} must return a tensor of floats, or a list of them: give what must be "
                    + (
                        "zero, as in `x.sum() - 1`"
                        if name == "equalities"
                        else "at most zero, as in `-x` for x ≥ 0"
                    )
                )
            self.forms.setdefault(name, answer)
            for one in parts:
                pieces.append((torch.view_as_real(one.resolve_conj()) if one.is_complex() else one).flatten())
                self._equalities += len(pieces[-1]) * (name == "equalities")
        space = self.problem.space
        if not sum(map(len, pieces)):
            raise ValueError("the constraints are empty: leave them out")
        values = torch.cat([piece.to(space.device, space.dtype) for piece in pieces])
        return values.masked_fill(values == -math.inf, -1e15)  # as SciPy's users write "no bound"

    def _residuals(self, values: Tensor) -> Tensor:
        return torch.maximum(values, -self.multipliers / self.weights).where(self.is_inequality, values)

    def _penalty(self) -> Tensor:
        residuals = self._residuals(self._values())
        return residuals @ torch.addcmul(self.multipliers, self.weights, residuals, value=0.5)

    def _changes(self, points: list[Tensor], share: float, *, by_entry: bool = False) -> Tensor:
        """The mean change of the cost and of each constraint over random steps of this share of the size.

        With `by_entry`, that is each entry's own size. Steps that make a value non-finite are shortened.
        """
        problem = self.problem

        def values_at(points: list[Tensor]) -> Tensor:
            cost = problem.call(points).detach()
            return torch.cat([(values := self._values()).new_tensor([cost.item()]), values])

        here, changes = values_at(points), []
        charts = [
            one.chart(one.step, x, torch.zeros_like(x), None)
            for one, x in zip(problem.variables, points, strict=True)
        ]
        for seed in range(3 * _PROBES):
            ends = []
            for chart, noise in zip(charts, problem.space.split(problem.space.noise(seed)), strict=True):
                mean = (norm(chart.extent()) or 1.0) / math.sqrt(noise.numel())
                sizes = chart.extent().abs().clamp_min(0.003 * mean) if by_entry else mean
                ends.append(chart.retract(chart.tangent_(noise * sizes), share))
            change = values_at(ends) - here
            if change.isfinite().all():
                changes.append(change.abs())
            else:
                share /= 3
            if len(changes) == _PROBES:
                break
        sizes = torch.stack(changes).mean(0) if changes else torch.zeros_like(here)
        # What hardly changes is constant but for rounding, and has no scale but its own size.
        sizes = sizes.where(sizes > 100 * problem.eps * here.abs(), here.abs())
        return sizes.where(sizes > 0, 1.0)
