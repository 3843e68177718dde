"""Parameters that are alike step as one batch, with the results of steps taken alone."""

import copy

import geoopt
import pytest
import torch

import quotorch as qt
from quotorch.manifolds import Quotient, Stiefel
from quotorch.optim._stack import Stack
from tests.helpers import MANIFOLDS, OPTIMIZERS, close, drift, orthonormal


def weights(manifolds, dtype=torch.float64):
    torch.manual_seed(0)
    return [qt.nn.constrain(torch.nn.Conv1d(4, 4, 2, groups=2, dtype=dtype), one).weight for one in manifolds]


def step(optimizers, points, seed, skip=None):
    torch.manual_seed(seed)
    for index, point in enumerate(points):
        gradient = 0.1 * torch.randn_like(point)
        point.grad = None if index == skip else gradient
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("manifold", MANIFOLDS)
@pytest.mark.parametrize("build", OPTIMIZERS)
def test_stacked_steps_equal_lone_ones_through_every_disturbance(manifold, build):
    manifolds = [manifold] * 5 + [Quotient(metric="euclidean"), Stiefel(retraction="polar"), geoopt.Sphere()]
    together, apart = weights(manifolds), weights(manifolds)
    one, many = build(together), [build([point]) for point in apart]
    for seed in range(12):
        if seed == 4:
            one.load_state_dict(copy.deepcopy(one.state_dict()))
        if seed == 6:
            one.state[together[2]].clear(), many[2].state.clear()
        if seed == 8:
            for value in filter(
                torch.is_tensor, [*one.state[together[0]].values(), *many[0].state[apart[0]].values()]
            ):
                value.zero_()
        if seed == 10:  # as in offloading the state and bringing it back
            for value in filter(torch.is_tensor, one.state[together[1]].values()):
                value.data = value.data.clone()
        step([one], together, seed, skip=1 if seed == 2 else None)
        step(many, apart, seed, skip=1 if seed == 2 else None)
    assert any(isinstance(member, Stack) for member in one._plans[0].members)
    for ours, theirs, optimizer in zip(together, apart, many, strict=True):
        close(ours, theirs)
        torch.testing.assert_close(one.state[ours], optimizer.state[theirs])


@pytest.mark.slow
def test_more_points_than_one_stack_holds_all_take_their_step():
    def points():
        torch.manual_seed(0)
        return [qt.nn.StiefelLinear(2048, 16, scale=False).double().weight for _ in range(33)]

    together, apart = points(), points()
    one, *many = (qt.optim.RiemannianAdam(some) for some in (together, *([point] for point in apart)))
    for seed in range(3):
        step([one], together, seed), step(many, apart, seed)
    assert [isinstance(member, Stack) for member in one._plans[0].members] == [True, True, False]
    close(torch.stack(together), torch.stack(apart))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("width", [64, 40_000])
def test_a_point_listed_twice_takes_one_step(width):
    def point():
        torch.manual_seed(0)
        return qt.nn.StiefelLinear(width, 16, scale=False).double().weight

    twice, once = point(), point()
    repeating, lone = (qt.optim.RiemannianAdam(some) for some in ([twice, twice], [once]))
    for seed in range(3):
        step([repeating], [twice], seed), step([lone], [once], seed)
    close(twice, once)


def test_a_nan_or_a_huge_gradient_spoils_no_other_point_of_its_stack():
    points, apart = (weights([Stiefel()] * 3, torch.bfloat16) for _ in range(2))
    optimizer, lone = qt.optim.RiemannianSGD(points, lr=0.1), qt.optim.RiemannianSGD(apart[2:], lr=0.1)
    step([optimizer], points, 0), step([lone], apart, 0)
    points[0].grad.fill_(torch.nan), points[1].grad.mul_(1e6)
    optimizer.step(), lone.step()
    assert points[0].isnan().any()
    assert drift(points[1].view(2, 2, 4)) < 1e-2
    torch.testing.assert_close(points[2], apart[2])


def test_points_that_leave_a_stack_keep_none_of_its_memory():
    points = weights([Stiefel()] * 12)
    optimizer = qt.optim.RiemannianSGD(points, lr=0.1, momentum=0.9)
    for frozen in range(11):
        optimizer.zero_grad()
        step([optimizer], points[frozen:], frozen)
    storages = [state["momentum_buffer"].untyped_storage() for state in optimizer.state.values()]
    assert sum({one.data_ptr(): one.nbytes() for one in storages}.values()) == 12 * points[0].nbytes


@pytest.mark.parametrize("transposed", [False, True])
def test_a_wide_point_is_orthonormalized_by_blocks_as_by_householder(transposed):
    start, gradient = orthonormal(320, 300), torch.randn(320, 300, dtype=torch.float64)
    point = geoopt.ManifoldParameter(
        start.T.contiguous().T if transposed else start.contiguous(), manifold=Stiefel()
    )
    q, r = torch.linalg.qr(start - 0.01 * Stiefel().proju(start, gradient))
    point.grad = gradient
    qt.optim.RiemannianSGD([point], lr=0.01).step()
    close(point, q * r.diagonal().sign())
