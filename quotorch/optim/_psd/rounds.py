"""One round widens the factor if need be, descends, drops idle columns, and tries for a certificate."""

import math

import torch
from torch import Tensor

from quotorch.optim._psd.certificate import Certificate
from quotorch.optim._psd.columns import principal_columns, with_new_columns, without_idle_columns
from quotorch.optim._psd.equalities import Equalities
from quotorch.optim._psd.objective import Objective
from quotorch.optim._psd.spot_checks import spot_check
from quotorch.optim._solve.minimize import minimize
from quotorch.optim._solve.result import Iteration

_LEAST_STEPS, _MOST_STEPS = 5, 500  # in one round
_PATIENCE = 30  # rounds without progress. One in which the solver finds no step counts as three.


class Rounds:
    def __init__(
        self, objective: Objective, U: Tensor, gap: float, max_rank: int, max_iterations: int
    ) -> None:
        self.objective, self.domain, self.U = objective, objective.domain, U
        self.gap, self.max_rank, self.max_iterations = gap, max_rank, max_iterations
        self.iterations = self.count = self.idle = self.widest = 0
        self.bound, self.least_excess = -math.inf, math.inf
        self.certificate: Certificate | None = None
        has_equalities = len(objective.equalities(U)) > 0
        self.equalities = Equalities(objective, U) if has_equalities else None
        self.spot_check()

    def spot_check(self) -> None:
        for share in (0.5, 1.0, 2.0):
            other = self.domain.random(self.U.shape[1], share * self.U.norm().item() or share)
            spot_check(self.objective.cost, self.U, other, self.domain, name="the cost")
            if self.equalities is not None:
                self.equalities.spot_check(self.U, other)

    def run_one(self, *, descends: bool) -> str:
        """Run a round, and return the status."""
        self.count += 1
        last, penalized, domain = self.certificate, self.objective.penalized, self.domain
        if last is not None and last.directions.numel() and self._room():
            wider = with_new_columns(penalized, self.U, domain, last.directions)
            self.U = principal_columns(wider, domain, self.max_rank)
        # The gap falls about as the gradient does, so the last round need not go as far as the others.
        reduction = 0.01 if last is None else max(0.01, 0.3 / max(last.excess, 1.0))
        stop = self._descend(reduction) if descends and self.U.any() else "converged"
        if stop == "unbounded" or self.U.norm() > torch.finfo(self.U.dtype).max ** 0.25:
            return "unbounded"
        rise = 0.0 if last is None else max(last.dual.rounding, last.allowed / 100)
        self.U = without_idle_columns(
            penalized, principal_columns(self.U, domain, self.max_rank), domain, rise
        )
        if self.equalities is not None:
            self.equalities.update_multipliers(self.U)
        most_new = max(1, min(self._room(), self.U.shape[1] + 2))
        self.certificate = Certificate(self.objective, self.U, self.gap, most_new)
        self.bound = max(self.bound, self.certificate.bound)
        return self._status(self.certificate, stop)

    def _room(self) -> int:
        return self.max_rank - self.U.shape[1] if self.U.any() else self.max_rank

    def _descend(self, reduction: float) -> str:
        """Step until the gradient's norm has fallen by this factor, and return `minimize`'s status."""
        parameter, first = self.domain.parameter(self.U.clone()), 0.0

        def has_fallen(step: Iteration) -> bool:
            nonlocal first
            self.iterations += 1
            if step.iteration <= _LEAST_STEPS:  # new columns start beside a saddle, where it rises at first
                first = max(first, step.gradient_norm)
            return step.iteration > _LEAST_STEPS and step.gradient_norm <= reduction * first

        try:
            return minimize(
                lambda: self.objective.penalized(self.domain.factor(parameter)),
                parameter,
                tolerance=0,
                max_iterations=min(_MOST_STEPS, self.max_iterations - self.iterations),
                memory=min(max(2**17 // parameter.numel(), 4), 30),  # more than the cache holds does not pay
                callback=has_fallen,
            ).status
        finally:
            self.U = self.domain.factor(parameter.detach().as_subclass(Tensor))

    def _status(self, certificate: Certificate, stop: str) -> str:
        equalities, dual = self.equalities, certificate.dual
        violation = 0.0 if equalities is None else equalities.violation / self.gap
        if (excess := max(certificate.excess, violation)) <= 1:
            return "certified"
        if (
            equalities
            and equalities.is_lagging
            and (violation > 1 or certificate.slack > certificate.allowed)
        ):
            if equalities.are_infeasible(self.U):
                return "infeasible"
            if stop != "iterations":
                equalities.raise_penalty()
        needs_rank = not self._room() and certificate.directions.numel() > 0
        if needs_rank and violation <= 1 and dual.residual <= max(certificate.allowed, 5 * dual.rounding):
            return "rank"
        if self.iterations >= self.max_iterations:
            return "iterations"
        if violation <= 1 and certificate.allowed < dual.rounding > certificate.error / 5:
            return "precision"
        if excess < 0.9 * self.least_excess or self.U.shape[1] > self.widest:
            self.idle = 0
        self.least_excess, self.widest = min(self.least_excess, excess), max(self.widest, self.U.shape[1])
        self.idle += {"iterations": 0, "callback": 1}.get(stop, 3)
        if self.idle < _PATIENCE:
            return "running"
        if self.U.norm() > 1 / torch.finfo(self.U.dtype).eps:  # a slow fall, such as a logarithm's
            return "unbounded"
        return "rank" if needs_rank else "stalled" if stop in ("stalled", "non-finite") else "precision"
