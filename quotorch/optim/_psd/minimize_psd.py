"""`minimize_psd`: its options, and its result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_count, check_positive
from quotorch._util.progress import Bar
from quotorch.optim._psd.domain import domain_of
from quotorch.optim._psd.objective import Objective
from quotorch.optim._psd.result import REASONS, PSDResult
from quotorch.optim._psd.rounds import Rounds
from quotorch.optim._psd.start import given_start, random_start
from quotorch.optim._solve.minimize import asks_to_stop

Callback = Callable[[PSDResult], bool | None]


def minimize_psd(
    cost: Callable[[Tensor], Tensor],
    n: int,
    *,
    diagonal: Any = None,
    blocks: int | None = None,
    trace: float | None = None,
    equalities: Callable[[Tensor], Any] | None = None,
    gap: float = 1e-6,
    max_rank: int | None = None,
    max_iterations: int = 50_000,
    start: Any = None,
    dtype: torch.dtype = torch.float64,
    device: torch.device | str | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> PSDResult:
    """Find the global minimum of a convex cost over positive semidefinite matrices X = LLᵀ, and prove it.

    It works on a thin factor L, and chooses its width. With one of `diagonal`, `blocks` and `trace`, the
    proof is a lower bound on the cost. Without, it is that the dual matrix S has S ⪰ 0 and SL = 0, to a
    tolerance. Above 1,200 rows the proof is probabilistic, and an optimum of zero has an absolute floor.

    Args:
        cost: A function of L, of n rows and any width, that gives a real scalar tensor. It must be a smooth,
            convex function of LLᵀ, and is refused if a spot check shows that it is not convex or not of LLᵀ.
        n: The number of X's rows.
        diagonal: X's diagonal: one positive number, or n of them.
        blocks: The size of the identity matrices that lie along X's diagonal.
        trace: X's trace.
        equalities: A function of L that returns a tensor, or a list of them, to be made zero. They must be
            linear in LLᵀ.
        gap: The share of |value| by which a certified value may exceed the optimum.
        max_rank: The most columns that L may have.
        max_iterations: The most steps to take, in all rounds together.
        start: A factor to start from, such as an earlier result's. It is not changed.
        dtype: That of L: float64 or float32. float32 needs a `gap` of about 1e-3.
        device: That of L. By default, that of `start`, or else torch's default.
        callback: A function that is given the result so far after each round, and once more after Ctrl-C. It
            returns True to stop.
        progress: Show a progress bar on stderr.

    Returns:
        A result with the `factor` L, its `value`, a `bound` under the optimum, and whether it is `certified`.
            Its `status` tells programs why it stopped, and its `reason` tells people. After Ctrl-C, the
            KeyboardInterrupt holds the result so far as its `result`.
    """
    for name, function in {"cost": cost, "equalities": equalities, "callback": callback}.items():
        if not callable(function) and (function is not None or name == "cost"):
            raise TypeError(f"{name} is a {type(function).__name__}: give a function of one argument")
    check_count("n", n)
    check_positive("gap", gap)
    check_count("max_iterations", max_iterations, least=0)
    if dtype not in (torch.float64, torch.float32):
        raise ValueError(f"dtype is {dtype!r}: give torch.float64 or torch.float32")
    device = start.device if device is None and isinstance(start, Tensor) else device
    like = torch.empty(0, dtype=dtype, device=device)
    with torch.inference_mode(False), torch.no_grad(), no_autocast(like.device):
        domain = domain_of(n, like, diagonal=diagonal, blocks=blocks, trace=trace)
        check_count("max_rank", most := n if max_rank is None else max_rank, least=domain.block)
        objective, most = Objective(cost, equalities, domain), min(most, n)
        try:
            U = random_start(objective, most) if start is None else given_start(start, domain, most)
            rounds = Rounds(objective, U, gap, most, max_iterations)
        except RuntimeError as error:
            raise ValueError(
                f"the cost or the equalities failed: {error}\nThey must take an L of {n} rows and any "
                f"width, in {dtype} on {like.device}: convert your data, or give `dtype` and `device`"
            ) from error
        try:
            return _solve(rounds, callback, progress=progress, is_warm=start is not None)
        except KeyboardInterrupt as interrupt:
            interrupt.result = result = _result(rounds, "interrupted")  # type: ignore[attr-defined]
            asks_to_stop(callback, result)
            raise


def _solve(rounds: Rounds, callback: Callback | None, *, progress: bool, is_warm: bool) -> PSDResult:
    status = "running"
    with Bar(desc="minimize_psd", unit=" rounds", disable=not progress) as bar:
        while status == "running":
            status = rounds.run_one(descends=rounds.count > 0 or not is_warm)  # a given start may be optimal
            if status not in ("running", "unbounded"):
                rounds.spot_check()
            result = _result(rounds, status)
            bar.set_postfix_str(
                f"cost={result.value:.8g}, bound={result.bound:.8g}, rank={result.rank}", False
            )
            bar.update()
            if asks_to_stop(callback, result) and status == "running":
                return _result(rounds, "callback")
    return result


def _result(rounds: Rounds, status: str) -> PSDResult:
    objective, U = rounds.objective, rounds.U
    value, h = objective.cost(U).item(), objective.equalities(U)
    is_certified = status == "certified"
    return PSDResult(
        factor=U * objective.domain.scale,
        value=value,
        bound=min(rounds.bound, value),
        certified=is_certified,
        status=status,
        reason=rounds.certificate.reason() if is_certified and rounds.certificate else REASONS[status],
        violation=h.abs().max().item() if len(h) else 0.0,
        iterations=rounds.iterations,
        rounds=rounds.count,
    )
