"""Weights whose rows are points: unit rows, hyperbolic tables, and sparse steps."""

import copy
import pickle

import geoopt
import pytest
import torch
from torch import nn, optim

import quotorch as qt
from quotorch.manifolds import Oblique, Stiefel
from tests.helpers import close, drift

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*moved far")

ROWS = [Oblique(), geoopt.Sphere(), geoopt.PoincareBall(), geoopt.Lorentz()]
OPTIMIZERS = {
    "our SGD": lambda weights: qt.optim.RiemannianSGD(weights, lr=0.05, momentum=0.9),
    "our Adam": lambda weights: qt.optim.RiemannianAdam(weights, lr=0.05, amsgrad=True),
    "our RMSprop": lambda weights: qt.optim.RiemannianRMSprop(weights, momentum=0.5, centered=True),
    "SGD": lambda weights: optim.SGD(weights, lr=0.05),
    "Adagrad": lambda weights: optim.Adagrad(weights, lr=0.05),
}


def table_on(manifold, **options):
    table = nn.Embedding(9, 4, **options)
    table.weight.data /= 10
    return qt.nn.constrain(table, copy.deepcopy(manifold))


def step(table, optimizer, rows):
    optimizer.zero_grad()
    rows = torch.as_tensor(rows, device=table.weight.device)
    (table(rows) * torch.arange(1.0, 5.0, device=rows.device)).sin().sum().backward()
    with torch.sparse.check_sparse_tensor_invariants():
        optimizer.step()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("manifold", ROWS, ids=str)
def test_a_sparse_step_is_the_dense_one_on_the_rows_used_and_moves_no_other(manifold, kind, device):
    sparse = table_on(manifold, sparse=True, dtype=torch.float64, device=device)
    dense, start = copy.deepcopy(sparse), sparse.weight.detach().clone()
    dense.sparse = False
    optimizers = [OPTIMIZERS[kind](one.parameters()) for one in (sparse, dense)]
    for _ in range(3):
        for table, optimizer in zip((sparse, dense), optimizers, strict=True):
            step(table, optimizer, [1, 4, 4])
    close(sparse.weight[[1, 4]], dense.weight[[1, 4]], 1e-8)
    before = sparse.weight.detach().clone()
    step(sparse, optimizers[0], [7])
    assert (sparse.weight != before).any(1).nonzero().flatten().tolist() == [7]
    assert (sparse.weight != start).any(1).nonzero().flatten().tolist() == [1, 4, 7]


@pytest.mark.parametrize("manifold", [Oblique(), Oblique(dim=-2), Stiefel()], ids=str)
@pytest.mark.parametrize("build", [optim.SparseAdam, lambda weights: optim.SGD(weights, momentum=0.9)])
def test_torchs_sparse_optimizers_keep_any_constraint(manifold, build):
    table = table_on(manifold, sparse=True)
    start, optimizer = table.weight.detach().clone(), build(list(table.parameters()))
    for rows in ([0, 1], [2], [1, 1]):
        step(table, optimizer, rows)
    assert qt.verify.check_model(table, tolerance=1e-6)
    assert (table.weight - start)[:3].norm(dim=1).min() > 1e-4


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", ["our Adam", "SGD"])
@pytest.mark.parametrize("manifold", ROWS[:2], ids=str)
def test_a_padding_row_stays_zero(manifold, kind, sparse):
    table = pickle.loads(pickle.dumps(table_on(manifold, padding_idx=2, sparse=sparse)))
    start, optimizer = table.weight.detach().clone(), OPTIMIZERS[kind](table.parameters())
    for rows in ([2], [0, 2, 5], [2, 5]):
        step(table, optimizer, rows)
    close(table.weight.norm(dim=1), (torch.arange(9) != 2).float())
    assert not table.weight[2].any()
    assert not table.weight[5].equal(start[5])
    assert qt.verify.check_model(table)


@pytest.mark.parametrize("dim", [-1, -2])
def test_adams_rate_on_unit_vectors_is_torchs(dim):
    layer = qt.nn.constrain(nn.Linear(768, 300, bias=False), Oblique(dim=dim))
    start, layer.weight.grad = layer.weight.detach().clone(), torch.randn(300, 768)
    qt.optim.RiemannianAdam(layer.parameters(), lr=1e-3).step()
    close(layer.weight.norm(dim=dim), torch.ones(start.shape[-3 - dim]))
    assert (layer.weight - start).square().mean().sqrt().item() == pytest.approx(1e-3, rel=0.01)


def test_the_manifold_of_a_table_answers_as_the_one_that_was_given():
    ball, table = geoopt.PoincareBall(c=0.5), table_on(geoopt.PoincareBall(c=0.5))
    manifold, a, b = table.weight.manifold, table.weight[:3], table.weight[3:6]
    for name, arguments in {
        "dist": (a, b),
        "dist2": (a, b),
        "norm": (a, b),
        "mobius_add": (a, b),
        "origin": (2, 4),
    }.items():
        torch.testing.assert_close(getattr(manifold, name)(*arguments), getattr(ball, name)(*arguments))
    assert manifold.c == ball.c


def test_a_table_that_would_land_on_the_balls_boundary_is_refused():
    table = nn.Embedding(50, 8)
    start = table.weight.detach().clone()
    with pytest.raises(ValueError, match="start near the origin"):
        qt.nn.constrain(table, geoopt.PoincareBall())
    assert table.weight.equal(start)


@pytest.mark.parametrize("kind", [optim.Adam, qt.optim.RiemannianAdam])
def test_a_far_hyperbolic_table_and_a_bias_on_the_ball_train(kind):
    model = nn.Sequential(nn.Embedding(9, 100), nn.Linear(100, 4))
    qt.nn.constrain(model[0], geoopt.Lorentz())
    qt.nn.constrain(model[1], geoopt.PoincareBall(), name="bias")
    optimizer, losses = kind(model.parameters(), lr=0.003), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append((model(torch.arange(9)) - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert qt.verify.check_model(model)


def test_lorentz_takes_float64_points_and_refuses_to_train_its_curvature():
    manifold = geoopt.Lorentz(learnable=True)
    point = geoopt.ManifoldParameter(manifold.projx(torch.randn(3, 4).double()), manifold=manifold)
    start, point.grad = point.detach().clone(), torch.ones_like(point)
    with pytest.raises(ValueError, match="curvature `k`"):
        qt.optim.RiemannianAdam([point, manifold.k]).step()
    qt.optim.RiemannianAdam([point]).step()
    assert not point.equal(start)
    close(point[:, 0].square() - point[:, 1:].square().sum(1), torch.ones(3).double(), 1e-6)


def test_a_pickled_layer_on_a_scaled_manifold_trains():
    layer = qt.nn.constrain(nn.Linear(5, 3, bias=False), geoopt.Scaled(Stiefel(), 2.0))
    twins = layer, pickle.loads(pickle.dumps(layer))
    for one in twins:
        one.weight.grad = torch.ones(3, 5)
        qt.optim.RiemannianSGD(one.parameters(), lr=0.1, momentum=0.5).step()
    assert twins[0].weight.equal(twins[1].weight)


def test_geoopts_samplers_run_on_the_reversible_retraction():
    manifold = Stiefel(retraction="cayley")
    x = geoopt.ManifoldParameter(manifold.random(5, 2, dtype=torch.float64))
    u = manifold.proju(x, torch.randn_like(x))
    y, carried = manifold.retr_transp(x, u, u)
    close(torch.stack(manifold.retr_transp(y, -carried, carried)), torch.stack([x, u]))
    sampler = geoopt.samplers.RHMC([x], epsilon=0.05, n_steps=5)
    for _ in range(30):
        sampler.step(lambda: 20 * x[0, 0])
    assert drift(x) < 1e-10 < 0.6 < x[0, 0]
    with pytest.raises(ValueError, match="reversible"):
        geoopt.samplers.RHMC([geoopt.ManifoldParameter(Stiefel().random(5, 2))])
