"""`minimize_psd` against optima that are known in closed form, and its options and refusals."""

import math
import pickle

import numpy as np
import pytest
import torch

import quotorch as qt
from quotorch.optim._psd import spectrum

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
solve = qt.optim.minimize_psd


def symmetric(n, seed=0):
    A = torch.from_numpy(np.random.default_rng(seed).standard_normal((n, n)))
    return (A + A.T) / 2


def linear(C):
    return lambda L: (L * (C @ L)).sum()


def nearest(A):
    return lambda L: (L @ L.T - A).square().sum()


def cycle(n):
    """The cost of max-cut on an odd cycle, and its optimum."""
    return lambda L: -(L - L.roll(1, 0)).square().sum() / 4, -n * (1 + math.cos(math.pi / n)) / 2


def assert_proves(result, optimum, gap=1e-6):
    assert result.certified, result
    assert result.bound <= optimum
    assert result.value - result.bound <= gap * abs(result.value)
    assert result.value == pytest.approx(optimum, rel=gap)


@pytest.mark.parametrize("units", [1e-9, 1.0, 1e9])
def test_a_given_diagonal_in_any_units(units):
    cost, optimum = cycle(11)
    weights = torch.logspace(-2, 2, 11, dtype=torch.float64)
    result = solve(lambda L: units * cost(L / weights[:, None]), 11, diagonal=weights.square())
    assert_proves(result, units * optimum)
    assert result.rank == 2
    torch.testing.assert_close(result.factor.norm(dim=1), weights)


def test_a_given_trace_finds_the_lowest_eigenvalue(device, dtype):
    A, gap = symmetric(20), 1e-6 if dtype == torch.float64 else 1e-4
    result = solve(linear(A.to(device, dtype)), 20, trace=3, gap=gap, dtype=dtype, device=device)
    assert_proves(result, 3 * torch.linalg.eigvalsh(A)[0].item(), gap)
    assert (result.factor.shape, result.factor.dtype, result.factor.device.type) == (
        (20, 1),
        dtype,
        device.type,
    )


def test_identity_blocks_solve_a_procrustes_problem(device):
    M = torch.from_numpy(np.random.default_rng(0).standard_normal((3, 3))).to(device)
    result = solve(lambda L: (M * (L[:3] @ L[3:].T)).sum(), 6, blocks=3, device=device)
    assert_proves(result, -torch.linalg.svdvals(M).sum().item())
    torch.testing.assert_close(result.factor[3:] @ result.factor[3:].T, torch.eye(3).to(M))


@pytest.mark.parametrize("units", [1e-8, 1.0, 1e8])
def test_a_free_matrix_is_certified_without_a_bound(units, device):
    values, vectors = torch.linalg.eigh(A := units * symmetric(30).to(device))
    result = solve(nearest(A), 30, device=device)
    assert result.certified
    assert (result.bound, result.rank) == (-math.inf, (values > 0).sum())
    assert "no strict bound" in result.reason
    X = result.factor @ result.factor.T
    torch.testing.assert_close(
        X / units, vectors * values.clamp_min(0) @ vectors.T / units, atol=1e-4, rtol=0
    )


def test_a_solution_of_full_rank_takes_few_rounds():
    result = solve(nearest(2 * torch.eye(60)), 60, diagonal=1)
    assert_proves(result, 60.0)
    assert (result.rank, result.rounds < 10) == (60, True)


@pytest.mark.parametrize("domain", [{}, {"diagonal": 1}], ids=str)
def test_an_optimum_of_zero_has_a_floor(domain):
    truth = torch.nn.functional.normalize(symmetric(12)[:, :3])
    result = solve(nearest(truth @ truth.T), 12, **domain)
    assert (result.certified, result.rank) == (True, 3)
    assert result.bound <= 0 <= result.value < 1e-12
    assert "absolute floor" in result.reason


def test_the_zero_matrix_can_be_the_solution_or_the_start():
    A = symmetric(8)
    result = solve(linear(A @ A), 8)
    assert (result.certified, result.value, result.factor.any()) == (True, 0, False)
    result = solve(nearest(A), 8, start=torch.zeros(8, 2))
    assert result.certified
    assert result.value == pytest.approx(
        torch.linalg.eigvalsh(A).clamp_max(0).square().sum().item(), rel=1e-6
    )


def test_lovasz_theta_of_the_pentagon(device):
    result = solve(
        lambda L: -L.sum(0).square().sum(),
        5,
        trace=1,
        equalities=lambda L: (L * L.roll(1, 0)).sum(1),
        device=device,
    )
    assert_proves(result, -math.sqrt(5))
    assert result.violation < 1e-6


@pytest.mark.parametrize("units", [1e-6, 1e6])
def test_equalities_on_a_free_matrix(units):
    A = symmetric(10)
    result = solve(linear(A), 10, equalities=lambda L: [L.square().sum() - units])
    assert result.certified
    assert result.value == pytest.approx(units * torch.linalg.eigvalsh(A)[0].item(), rel=1e-5)


def test_a_bisection_has_no_feasible_matrix_of_full_rank():
    cost, n = cycle(12)[0], 12
    result = solve(lambda L: -cost(L), n, diagonal=1, equalities=lambda L: L.sum(0).square().sum(), gap=1e-4)
    assert_proves(result, n * (1 - math.cos(2 * math.pi / n)) / 2, 1e-4)


@pytest.mark.parametrize(
    ("domain", "equalities"),
    [
        ({"diagonal": 1}, lambda L: L[0] @ L[1] - 2),
        ({"trace": 1}, lambda L: [L[0] @ L[1] - 0.1, L[0] @ L[1] - 0.2]),
        ({}, lambda L: L.square().sum() + 1),
        ({}, lambda L: [L[0] @ L[0] - 1, L[1] @ L[1] - 1, L[0] @ L[1] - 1.5]),
    ],
)
def test_an_infeasible_problem_says_so(domain, equalities):
    result = solve(nearest(symmetric(6)), 6, equalities=equalities, **domain)
    assert (result.status, result.certified) == ("infeasible", False)


@pytest.mark.parametrize(
    ("cost", "equalities"),
    [
        (linear(symmetric(6)), None),
        (linear(torch.diag(torch.tensor([1, 1, 1, 1, 1, -1e-4]).double())), None),
        (lambda L: L[0] @ L[1], lambda L: L[0] @ L[0] - 1),
        (lambda L: -L.square().sum().log1p(), None),
    ],
)
def test_an_unbounded_problem_says_so(cost, equalities):
    result = solve(cost, 6, equalities=equalities)
    assert (result.status, result.certified, result.bound) == ("unbounded", False, -math.inf)


@pytest.mark.parametrize("units", [1e-9, 1e9])
@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda L: L.abs().sum(), "columns are rotated"),
        (lambda L: L[0].square().mean(), "zeros is appended"),
        (lambda L: -(L @ L.T).square().sum(), "not convex"),
        (lambda L: (L[0] - L[1]).norm(), "not convex"),
        (lambda L: L.detach().square().sum(), "no dependence"),
        (lambda L: (L[0] @ L[1] - 5).log(), "not finite"),
        (lambda L: L.square().sum(1), "one real number"),
        (linear(torch.eye(6)), "any width, in torch.float64"),
    ],
)
def test_a_wrong_cost_is_refused(cost, message, units):
    with pytest.raises(ValueError, match=message):
        solve(lambda L: units * cost(L), 6, diagonal=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"equalities": lambda L: L.sum(0)}, "depends on L's width"),
        ({"equalities": lambda L: L[:, 0]}, "columns are rotated"),
        ({"equalities": lambda L: (L[0] @ L[1]).square() - 0.1}, "must be linear"),
        ({"equalities": lambda L: L[0] @ L[1] == 0}, "tensor of floats"),
        ({"equalities": 0}, "give a function"),
        ({"diagonal": 1, "trace": 1}, "only one of"),
        ({"diagonal": [1, 2]}, "or 6 of them"),
        ({"diagonal": -1}, "above zero"),
        ({"trace": 0}, "above zero"),
        ({"blocks": 4}, "does not divide"),
        ({"blocks": 3, "max_rank": 2}, "at least 3"),
        ({"gap": 0}, "above zero"),
        ({"dtype": torch.complex128}, "float64 or"),
        ({"start": torch.ones(5, 2)}, "6 rows"),
        ({"start": torch.zeros(6, 2), "diagonal": 1}, "rows of zeros"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(nearest(symmetric(6)), 6, **options)


def test_a_warm_start_is_used_and_left_alone():
    cost = linear(symmetric(20))
    first = pickle.loads(pickle.dumps(solve(cost, 20, diagonal=2, gap=1e-8)))
    start = first.factor.clone()
    again = solve(cost, 20, diagonal=2, start=start)
    assert (again.certified, again.iterations) == (True, 0)
    assert torch.equal(start, first.factor)


def test_the_callback_sees_each_round_and_may_stop(capsys):
    seen, state = [], torch.get_rng_state()
    result = solve(linear(symmetric(20)), 20, diagonal=1, callback=seen.append, progress=True)
    assert [one.status for one in seen] == ["running"] * (result.rounds - 1) + ["certified"]
    assert "rank=" in capsys.readouterr().err
    stopped = solve(linear(symmetric(20)), 20, diagonal=1, callback=lambda so_far: so_far.factor.any())
    assert (stopped.status, stopped.value) == ("callback", seen[0].value)
    assert torch.equal(state, torch.get_rng_state())


def test_ctrl_c_leaves_the_best_factor_so_far():
    cost, values, seen = linear(symmetric(40)), [], []

    def interrupted(L):
        values.append(cost(L).item())
        if len(values) == 35:
            raise KeyboardInterrupt
        return cost(L)

    with pytest.raises(KeyboardInterrupt) as caught:
        solve(interrupted, 40, diagonal=1, callback=seen.append)
    assert seen[-1] is caught.value.result
    assert seen[-1].status == "interrupted"
    assert cost(seen[-1].factor).item() == pytest.approx(min(values[:34]))


def test_a_sparse_matrix_need_not_be_symmetric_or_the_same_in_each_call(monkeypatch):
    monkeypatch.setattr(spectrum, "LARGEST_DENSE", 0)
    A = symmetric(60).triu() * (symmetric(60, seed=1) > 1)
    sparse, optimum = A.to_sparse_csr(), torch.linalg.eigvalsh(A + A.T)[0].item() / 2
    assert_proves(solve(linear(sparse), 60, trace=1), optimum)
    assert_proves(solve(lambda L: linear(2 * sparse)(L), 60, trace=1), 2 * optimum)


def test_a_large_problem_forms_no_square_matrix():
    n, widths = 3000, []
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], n))

    def cost(L):
        widths.append(L.shape[1])
        return -(signs @ L).square().sum()

    result = solve(cost, n, diagonal=1)
    assert_proves(result, -(n**2))
    assert (result.rank, max(widths) < 60, "probabilistic" in result.reason) == (1, True, True)


def test_it_runs_in_inference_mode_and_on_the_default_device(device):
    cost, optimum = cycle(5)
    with torch.inference_mode(), device:
        result = solve(cost, 5, diagonal=1)
    assert_proves(result, optimum)
    assert result.factor.device.type == device.type
