"""Constraints under torch's own optimizers, sparse tables, and unit columns. All on one thread."""

import copy

import geoopt
import torch
from torch import nn

import quotorch as qt
from benchmarks.steps import SIZES, optimizer_of, ours, problem
from benchmarks.timing import median_seconds, one_thread, print_rows


@one_thread()
def any_optimizer(device):
    """What the constraint adds to AdamW's step, beside a whole step of our rSGD-M."""
    for n, p in SIZES:
        one = problem(n, p, device)
        plain = nn.Parameter(one[0].clone())
        plain.grad = one[1].clone()
        contenders = {
            "rSGD-M": ours(one).step,
            "plain": torch.optim.AdamW([plain], lr=1e-4).step,
            "held": optimizer_of(torch.optim.AdamW, qt.manifolds.Stiefel(), one, lr=1e-4).step,
        }
        times = median_seconds(contenders, rounds=21, burst=0.04)
        rows = {"our rSGD-M step": times["rSGD-M"], "what AdamW's step gains": times["held"] - times["plain"]}
        print_rows(f"Stiefel under torch's AdamW, {n}×{p}", rows)


@one_thread()
def sparse_table(device):
    rows = torch.randint(100_000, (1024,), device=device)
    gradient = torch.sparse_coo_tensor(
        rows[None], torch.randn(1024, 128, device=device), (100_000, 128), check_invariants=True
    )

    def step(kind, manifold):
        table = nn.Embedding(100_000, 128, sparse=True, device=device)
        table.weight.data = manifold.projx(table.weight.data / 100)
        weight = qt.nn.constrain(table, manifold).weight
        if kind is geoopt.optim.SparseRiemannianAdam:
            weight = geoopt.ManifoldParameter(weight.detach(), manifold=manifold)
        weight.grad = gradient
        return kind([weight], lr=1e-5).step

    for manifold in (qt.manifolds.Oblique(), geoopt.Sphere(), geoopt.PoincareBall(), geoopt.Lorentz()):
        theirs = geoopt.Sphere() if manifold.ndim == 2 else manifold
        contenders = {
            "geoopt's sparse Adam": step(geoopt.optim.SparseRiemannianAdam, theirs),
            "`RiemannianAdam`": step(qt.optim.RiemannianAdam, manifold),
            "torch's `SparseAdam`": step(torch.optim.SparseAdam, manifold),
        }
        print_rows(f"1,024 rows of 100,000×128 on {manifold.name}", median_seconds(contenders, burst=0.05))


@one_thread()
def autoencoder(device):
    """A whole training step at a batch of 256, and the decoder's update alone."""
    data = torch.randn(256, 512, device=device)
    plain = nn.Sequential(nn.Linear(512, 4096), nn.ReLU(), nn.Linear(4096, 512)).to(device)

    def steps(kind, *, renormalizes):
        model = copy.deepcopy(plain)
        weight = model[2].weight
        if not renormalizes:
            qt.nn.constrain(model[2], qt.manifolds.Oblique(dim=-2))
        optimizer, alone = kind(model.parameters(), lr=1e-4), kind([weight], lr=1e-6)

        def update(optimizer=alone):
            optimizer.step()
            if renormalizes:
                weight.data /= weight.data.norm(dim=0, keepdim=True)

        def whole():
            optimizer.zero_grad()
            (model(data) - data).square().mean().backward()
            update(optimizer)

        return whole, update

    cases = {
        "Adam, then a renormalization": steps(torch.optim.Adam, renormalizes=True),
        "`RiemannianAdam` on `Oblique`": steps(qt.optim.RiemannianAdam, renormalizes=False),
        "Adam on `Oblique`": steps(torch.optim.Adam, renormalizes=False),
    }
    for place, work in enumerate(["autoencoder's step, 512×4096", "its decoder's update alone"]):
        print_rows(work, median_seconds({name: both[place] for name, both in cases.items()}, rounds=15))
