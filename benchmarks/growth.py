"""How time and memory grow at ten times each size. Every case has a process of its own. Linux only."""

import json
import subprocess
import sys

import torch

import quotorch as qt
from benchmarks import steps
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


_POINTS = [(2048, 128), (20480, 128), (2048, 1280)]
CASES = {
    "narrow Stiefel step": (_stiefel, [(784, 20), (7840, 20), (784, 200)]),
    "Stiefel step": (_stiefel, _POINTS),
    "Stiefel step, Adam": (_adam, _POINTS),
    "quotient step": (_quotient, _POINTS),
    "matrices of 64 rows": (_many, [(200, 16), (2000, 16)]),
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
    print("\n| work, on the CPU | size | ms | peak MB beyond the input |\n|---|---|--:|--:|")
    for name, (_, sizes) in CASES.items():
        for size in sizes:
            line = [sys.executable, "-m", "benchmarks.growth", json.dumps([name, size])]
            seconds, memory = json.loads(subprocess.check_output(line))
            print(f"| {name} | {size[0]:,}×{size[1]:,} | {seconds * 1e3:,.1f} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
