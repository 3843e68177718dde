"""`minimize` against pymanopt's best solver on eight of its usual problems, with the same torch cost."""

import contextlib
import math
import statistics
import time

import geoopt
import pymanopt
import torch
from pymanopt import manifolds as peer
from pymanopt.optimizers import ConjugateGradient, TrustRegions

import quotorch as qt
from benchmarks.timing import one_thread
from examples import eigenspace, karcher_mean, packing, procrustes

_ROUNDS = 5
_LONGEST = 3.0  # seconds


def _drawn(manifold, *shape):
    return manifold.random(*shape, dtype=torch.float64)


def _problems():
    """The title, the cost, our starts, and pymanopt's manifold. Its oblique points have unit columns."""
    torch.manual_seed(0)
    _, cost, start = eigenspace.problem()
    yield "dominant subspace, 128×3", cost, [start], peer.Grassmann(128, 3)
    matrix, weights = eigenspace.problem(60)[0], torch.arange(4, 0, -1.0).double()
    start = _drawn(qt.manifolds.Stiefel(), 60, 4)
    yield "weighted trace, 60×4", lambda x: (x * (matrix @ x) * weights).sum(), [start], peer.Stiefel(60, 4)
    target, start = (
        (factor := torch.randn(1000, 5).double()) @ factor.T,
        _drawn(qt.manifolds.Quotient(), 1000, 5),
    )
    yield (
        "low-rank approximation, 1,000×5",
        lambda y: (y @ y.T - target).square().sum(),
        [start],
        peer.PSDFixedRank(1000, 5),
    )
    _, cost, starts = procrustes.problem()
    product = peer.Product([peer.SpecialOrthogonalGroup(3, k=50), peer.Euclidean(3, 10)])
    yield "generalized Procrustes, 50 clouds", cost, starts, product
    edges = (torch.rand(100, 100) < 0.1).triu(1).double()
    laplacian, start = (
        (edges + edges.T).sum(0).diag() - edges - edges.T,
        _drawn(qt.manifolds.Oblique(), 100, 15),
    )
    yield "max-cut, 100×15", lambda y: -(y * (laplacian @ y)).sum() / 4, [start], peer.Oblique(15, 100)
    rows, start = _drawn(qt.manifolds.Oblique(), 2, 40, 3).data, _drawn(qt.manifolds.Oblique(), 40, 3)
    noisy = rows[0] @ rows[0].T + 0.2 * eigenspace.problem(40)[0]
    yield (
        "nearest correlation, 40×3",
        lambda x: (x @ x.T - noisy).square().sum() / 4,
        [start],
        peer.Oblique(3, 40),
    )
    cost, start = packing.problem()
    yield "Thomson's problem, 24 charges", cost, [start], peer.Oblique(3, 24)
    _, cost, start = karcher_mean.problem()
    start = geoopt.ManifoldTensor(start, manifold=karcher_mean.manifold)
    yield "Karcher mean of 50, 5×5", cost, [start], peer.SymmetricPositiveDefinite(5)


def _ours(cost, starts, **options):
    points = [
        geoopt.ManifoldParameter(one.detach().clone(), manifold=one.manifold)
        if hasattr(one, "manifold")
        else torch.nn.Parameter(one.clone())
        for one in starts
    ]
    return qt.optim.minimize(lambda: cost(*points), points, **options)


def _theirs(cost, starts, manifold, kind, **options):
    is_oblique, arrays = isinstance(manifold, peer.Oblique), [one.detach().numpy().copy() for one in starts]
    function = pymanopt.function.pytorch(manifold)(
        (lambda x: cost(x.T))
        if is_oblique
        else (lambda x: cost(x))
        if len(starts) == 1
        else (lambda r, a: cost(r, a))
    )
    start = arrays[0].T if is_oblique else arrays[0] if len(arrays) == 1 else arrays
    kind(verbosity=0, **options).run(pymanopt.Problem(manifold, function), initial_point=start)


def _seconds(solve, cost, goal):
    """The processor time until the cost first meets the goal. Infinite if it never does."""
    started, seconds = time.process_time(), math.inf

    def watched(*points):
        nonlocal seconds
        value, now = cost(*points), time.process_time() - started
        if value.item() <= goal:
            seconds = now
        if seconds < math.inf or now > _LONGEST:
            raise TimeoutError
        return value

    # pymanopt's trust regions fail on the Hessian at a repeated eigenvalue.
    with contextlib.suppress(TimeoutError, torch.linalg.LinAlgError):
        solve(watched)
    return seconds


@one_thread()
def small_problems(_):
    ratios = []
    for title, cost, starts, manifold in _problems():
        goal, endless = _ours(cost, starts).value + 1e-8, {"min_gradient_norm": 0, "min_step_size": 0}
        solvers = {"quotorch": lambda cost, starts=starts: _ours(cost, starts)}
        for name, kind in {"conjugate gradients": ConjugateGradient, "trust regions": TrustRegions}.items():
            solvers[name] = lambda cost, more=(starts, manifold, kind), endless=endless: _theirs(
                cost, *more, **endless
            )
        times, whole = {name: [] for name in solvers}, []
        for _ in range(_ROUNDS):
            for name, solve in solvers.items():
                if sum(times[name]) < _LONGEST:
                    times[name].append(_seconds(solve, cost, goal))
            started, result = time.process_time(), _ours(cost, starts)
            whole.append((time.process_time() - started, result.history[-1].seconds))
        medians = {name: statistics.median(values) for name, values in times.items()}
        ours, best = medians.pop("quotorch"), min(medians, key=medians.get)
        ratios.append(medians[best] / ours)
        call, steps = sorted(whole)[_ROUNDS // 2]
        print(f"| {title} | quotorch | {1e3 * ours:,.1f} | |")
        print(f"| | pymanopt, {best} | {1e3 * medians[best]:,.1f} | {ratios[-1]:.2f}× |")
        print(
            f"| | our whole call, whose checks at the stop add {call / steps - 1:.0%} | {1e3 * call:,.1f} | "
            f"{call / ours:.2f}× |"
        )
    print(f"| the median of the eight | pymanopt's best | | {statistics.median(ratios):.2f}× |")
