"""What each kernel earns: a step's time with it, and with the next simpler way."""

import functools
from unittest import mock

import torch

import quotorch as qt
from benchmarks.steps import SIZES, optimizer_of, problem
from benchmarks.timing import median_seconds, print_rows
from quotorch._geometry import steps
from quotorch.manifolds import _kernels
from quotorch.optim import _point

_SIMPLER = {"LapackQR": "CholeskyQR", "BlockedQR": "CholeskyQR", "LapackDamping": "CholeskyDamping"}
_STEPS = 10


def _steps_by(name, optimizer):
    kind = steps.step_by_formulas if name == "the formulas" else getattr(_kernels, name)
    with mock.patch.object(_point, "step_at", lambda manifold, x, **_: kind(manifold, x)):
        for _ in range(_STEPS):
            optimizer.step()


def kernels(device):
    for manifold, lr in [
        (qt.manifolds.Stiefel(), 0.01),
        (qt.manifolds.Quotient(), 1e-5),
        (qt.manifolds.Oblique(dim=-2), 0.01),
    ]:
        for n, p in SIZES:
            one = problem(n, p, device)
            chosen = type(steps.step_at(manifold, torch.as_tensor(one[0]))).__name__
            contenders = {
                name: functools.partial(
                    _steps_by, name, optimizer_of(qt.optim.RiemannianSGD, manifold, one, lr=lr, momentum=0.9)
                )
                for name in (chosen, _SIMPLER.get(chosen, chosen), "the formulas")
            }
            print_rows(
                f"{_STEPS} rSGD-M steps, {manifold.name}, {n}×{p}", median_seconds(contenders, rounds=5)
            )
