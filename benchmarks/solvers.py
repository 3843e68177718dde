"""`minimize` against pymanopt: the time until the cost first comes near its least value, in float64."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import geoopt
import numpy as np
import pymanopt
import torch
from pymanopt.optimizers import ConjugateGradient, TrustRegions

import quotorch as qt
from benchmarks.timing import median_seconds, one_thread, print_rows

_LONGEST = 25.0  # seconds, after which a solver is stopped
_ROUNDS = 5


@dataclass
class Problem:
    title: str
    manifold: geoopt.Manifold
    peer: pymanopt.manifolds.manifold.Manifold
    start: torch.Tensor
    cost: Callable
    numpy: tuple[Callable, Callable, Callable]  # the cost, its gradient and its Hessian's product
    goal: float


def _symmetric(n):
    noise = torch.randn(n, n, dtype=torch.float64)
    return (noise + noise.T) / 2


def _frame(n, p):
    return torch.linalg.qr(torch.randn(n, p, dtype=torch.float64)).Q.contiguous()


def _trace_problem(title, manifold, peer, matrix, weights):
    """tr(XᵀAX·diag(weights)), whose least value pairs the largest weight with the lowest eigenvalue."""
    a, w = matrix.cpu().numpy(), weights.cpu().numpy()
    by_hand = (lambda x: np.sum(x * (a @ x) * w), lambda x: 2 * (a @ x) * w, lambda _, u: 2 * (a @ u) * w)
    least = np.linalg.eigvalsh(a)[: len(w)] @ w

    def cost(x):
        return (x * (matrix.to(x.device) @ x) * weights.to(x.device)).sum()

    return Problem(title, manifold, peer, _frame(len(a), len(w)), cost, by_hand, least + 1e-8)


def eigenspace(device, n=1000, p=10):
    peer, weights = pymanopt.manifolds.Grassmann(n, p), torch.ones(p, dtype=torch.float64, device=device)
    title = f"{p} lowest eigenvectors of {n:,}×{n:,}"
    return _trace_problem(title, qt.manifolds.Grassmann(), peer, _symmetric(n).to(device), weights)


def brockett(device, n=300, p=10):
    peer, weights = (
        pymanopt.manifolds.Stiefel(n, p),
        torch.arange(p, 0, -1, dtype=torch.float64, device=device),
    )
    title = f"weighted trace, {n}×{p}"
    return _trace_problem(title, qt.manifolds.Stiefel(), peer, _symmetric(n).to(device), weights)


def completion(device, n=500, p=5, seen=0.28):
    """A matrix whose eigenvalues fall from 1 to 1/1,000, from the leading eigenvectors of what is seen."""
    factor = _frame(n, p) * torch.logspace(0, -1.5, p, dtype=torch.float64)
    upper = (torch.rand(n, n) < seen).triu()
    mask = (upper | upper.T).double()
    target = factor @ factor.T * mask
    values, vectors = torch.linalg.eigh(target / seen)
    m, t = mask.numpy(), target.numpy()
    by_hand = (
        lambda x: np.sum(np.square(x @ x.T * m - t)) / 4,
        lambda x: (x @ x.T * m - t) @ x,
        lambda x, u: (x @ x.T * m - t) @ u + ((u @ x.T + x @ u.T) * m) @ x,
    )
    mask, target = mask.to(device), target.to(device)

    def cost(x):
        return (x @ x.T * mask.to(x.device) - target.to(x.device)).square().sum() / 4

    peer, start = pymanopt.manifolds.PSDFixedRank(n, p), (vectors[:, -p:] * values[-p:].sqrt()).contiguous()
    return Problem(
        f"rank-{p} completion of {n}×{n}", qt.manifolds.Quotient(), peer, start, cost, by_hand, 1e-12
    )


PROBLEMS = (eigenspace, brockett, completion)


class _StopError(Exception):
    pass


def _seconds_to_goal(problem, solve, cost):
    """A solver is stopped by its own cost, at the first call that meets the goal. Infinite if none does."""
    started, seconds = time.perf_counter(), np.inf

    def watched(x):
        nonlocal seconds
        value = cost(x)
        if value.item() <= problem.goal:
            seconds = time.perf_counter() - started
        if seconds < np.inf or time.perf_counter() > started + _LONGEST:
            raise _StopError
        return value

    with contextlib.suppress(_StopError):
        solve(watched)
    return seconds


def _ours(problem, device, method):
    def solve(cost):
        x = geoopt.ManifoldParameter(problem.start.to(device, copy=True), manifold=problem.manifold)
        qt.optim.minimize(lambda: cost(x), [x], method=method, tolerance=0, max_iterations=10**6)

    return lambda: _seconds_to_goal(problem, solve, problem.cost)


def _theirs(problem, kind, *, by_hand):
    def solve(cost):
        if by_hand:
            wrap, (_, gradient, hessian) = pymanopt.function.numpy(problem.peer), problem.numpy
            derivatives = {"euclidean_gradient": wrap(gradient), "euclidean_hessian": wrap(hessian)}
        else:
            wrap, derivatives = pymanopt.function.pytorch(problem.peer), {}
        limits = {
            "max_iterations": 10**6,
            "max_cost_evaluations": 10**9,
            "min_gradient_norm": 0,
            "min_step_size": 0,
        }
        optimizer = kind(verbosity=0, **limits)
        optimizer.run(
            pymanopt.Problem(problem.peer, wrap(cost), **derivatives),
            initial_point=problem.start.numpy().copy(),
        )

    return lambda: _seconds_to_goal(problem, solve, problem.numpy[0] if by_hand else problem.cost)


@one_thread()
def solvers(device):
    """pymanopt always runs on the CPU."""
    for build in PROBLEMS:
        torch.manual_seed(0)
        problem = build(device)
        contenders = {
            "quotorch": _ours(problem, device, "lbfgs"),
            "quotorch, conjugate gradients": _ours(problem, device, "cg"),
            "quotorch, trust regions": _ours(problem, device, "trust-region"),
            "pymanopt, conjugate gradients, torch": _theirs(problem, ConjugateGradient, by_hand=False),
            "pymanopt, conjugate gradients, NumPy": _theirs(problem, ConjugateGradient, by_hand=True),
            "pymanopt, trust regions, torch": _theirs(problem, TrustRegions, by_hand=False),
            "pymanopt, trust regions, NumPy": _theirs(problem, TrustRegions, by_hand=True),
        }
        times = {name: [] for name in contenders}
        for _ in range(1 + _ROUNDS):  # the first warms up
            for name, run in contenders.items():
                if sum(times[name]) < _LONGEST:
                    times[name].append(run())
        medians = {name: statistics.median(values[1:] or values) for name, values in times.items()}
        print_rows(problem.title, medians, longest=_LONGEST)


@one_thread()
def iteration(device):
    """What an iteration of L-BFGS adds to the cost and its gradient."""
    for build in PROBLEMS:
        torch.manual_seed(0)
        problem = build(device)
        x = geoopt.ManifoldParameter(problem.start.to(device, copy=True), manifold=problem.manifold)

        def solve(problem=problem, x=x):
            x.data.copy_(problem.start)
            return qt.optim.minimize(lambda: problem.cost(x), [x], tolerance=0, max_iterations=100)

        def evaluate(problem=problem, x=x, count=solve().evaluations):  # noqa: B008
            for _ in range(count):
                torch.autograd.grad(problem.cost(x), x)

        contenders = {"the cost and its gradient alone": evaluate, "with L-BFGS": solve}
        print_rows(f"100 iterations, {problem.title}", median_seconds(contenders, rounds=9))
