"""How time and memory grow at ten times each size. Every case has a process of its own. Linux only."""

import functools
import json
import subprocess
import sys

import geoopt
import torch

import quotorch as qt
from benchmarks import batches, steps
from benchmarks.timing import median_seconds, seconds_of


def _stiefel(n, p):
    return steps.ours(steps.problem(n, p, "cpu")).step


def _quotient(n, p):
    point = steps.problem(n, p, "cpu")
    return steps.optimizer_of(
        qt.optim.RiemannianSGD, qt.manifolds.Quotient(), point, lr=1e-6, momentum=0.9
    ).step


def _adam(n, p):
    point = steps.problem(n, p, "cpu")
    return steps.optimizer_of(qt.optim.RiemannianAdam, qt.manifolds.Stiefel(), point, lr=1e-3).step


def _many(count, p):
    return steps.ours(*(steps.problem(64, p, "cpu") for _ in range(count))).step


def _triplets(batch, width):
    x, loss = torch.randn(batch, width, requires_grad=True), qt.losses.TripletLoss(mining="semihard-all")
    return lambda: loss(torch.nn.functional.normalize(x), torch.arange(batch) // 8).backward()


def _retrieval(count, width):
    x = torch.randn(count, width)
    return lambda: qt.evaluation.retrieval(x, torch.arange(count) // 5)


def _minimize(method, n, p):
    """On a cost that has no n×n matrix of its own. A trust region's iteration is many products."""
    start, _ = steps.problem(n, p, "cpu")
    options = {"method": method, "tolerance": 0, "max_iterations": 6 if method == "trust-region" else 20}
    diagonal = torch.linspace(0, 1, n).unsqueeze(1)

    def solve():
        x = geoopt.ManifoldParameter(start.clone(), manifold=qt.manifolds.Grassmann())
        qt.optim.minimize(lambda: (diagonal * x * x).sum(), x, **options)

    return solve


_POINTS = [(2048, 128), (20480, 128), (2048, 1280)]
CASES = {
    "narrow Stiefel step": (_stiefel, [(784, 20), (7840, 20), (784, 200)]),
    "Stiefel step": (_stiefel, _POINTS),
    "Stiefel step, Adam": (_adam, _POINTS),
    "quotient step": (_quotient, _POINTS),
    "matrices of 64 rows": (_many, [(200, 16), (2000, 16)]),
    **{
        f"minimize, {method}": (functools.partial(_minimize, method), [(20_000, 10), (200_000, 10)])
        for method in ("lbfgs", "cg", "trust-region")
    },
    "batch of eigenproblems": (batches.eigenproblems_together, [(1000, 10), (10_000, 10), (100_000, 10)]),
    **{
        f"batch of rotation fits, {count or 'no'} unrolled steps": (
            functools.partial(batches.rotation_layer, count),
            [(64, 30), (4096, 30)],
        )
        for count in (0, 30, 100)
    },
    "triplets": (_triplets, [(819, 128), (8192, 128)]),
    "retrieval": (_retrieval, [(20_000, 128), (200_000, 128), (60_000, 512)]),
}


def _megabytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1e3


def _measure(name, size):
    build, _ = CASES[name]
    build(64, 8)()  # so that libraries are loaded before memory is counted
    call = build(*size)
    with open("/proc/self/clear_refs", "w") as reset:
        reset.write("5")  # the peak starts again from here
    before = _megabytes("VmRSS")
    seconds = seconds_of(call, 1) if size[0] > 50_000 else median_seconds({name: call}, rounds=3)[name]
    return seconds, _megabytes("VmHWM") - before


def growth(_):
    _print_table(name for name in CASES if not name.startswith(("minimize", "batch")))


def batch_growth(_):
    _print_table(name for name in CASES if name.startswith("batch"))


def solver_growth(_):
    _print_table(name for name in CASES if name.startswith("minimize"))


def _print_table(names):
    print("\n| work, on the CPU | size | ms | peak MB beyond the input |\n|---|---|--:|--:|")
    for name in names:
        for size in CASES[name][1]:
            line = [sys.executable, "-m", "benchmarks.growth", json.dumps([name, size])]
            seconds, memory = json.loads(subprocess.check_output(line))
            print(f"| {name} | {size[0]:,}×{size[1]:,} | {seconds * 1e3:,.1f} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
