"""No false certificate, and no bound above the optimum: on problems whose optimum is planted."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quotorch as qt
from quotorch.optim._psd import spectrum
from quotorch.optim._psd.domain import Domain

N = 42
seeds = st.integers(0, 10_000)


@pytest.fixture(params=["dense", "lanczos"])
def eigensolver(request, monkeypatch):
    if request.param == "lanczos":
        monkeypatch.setattr(spectrum, "LARGEST_DENSE", 0)
    return request.param


def planted(seed, *, rank=4, cluster=1.0):
    """C = S + Λ, where S ⪰ 0 is zero on a factor with unit rows. So tr Λ is the least of ⟨C, X⟩.

    Half of S's other eigenvalues are about as small as `cluster`.
    """
    rng = np.random.default_rng(seed)
    factor = rng.standard_normal((N, rank))
    rest = np.linalg.svd(factor / np.linalg.norm(factor, axis=1, keepdims=True))[0][:, rank:]
    values = rng.uniform(0.5, 2, N - rank) * np.where(np.arange(N - rank) % 2, cluster, 1)
    multipliers = rng.uniform(0, 1, N)
    return torch.from_numpy(rest * values @ rest.T + np.diag(multipliers)), multipliers.sum()


def solve_and_check(C, optimum, *, gap=1e-6, dtype=torch.float64, **options):
    """Every round's result must be sound, by the optimum and by a dense eigensolver in float64."""
    seen, data = [], C.to(options.get("device"), dtype)
    qt.optim.minimize_psd(
        lambda L: (L * (data @ L)).sum(), N, diagonal=1, gap=gap, dtype=dtype, callback=seen.append, **options
    )
    for result in seen:
        L = torch.nn.functional.normalize(result.factor.double().cpu())
        multipliers = (L * (C @ L)).sum(1)
        assert result.bound <= optimum
        if result.certified:
            lowest = torch.linalg.eigvalsh(C - multipliers.diag())[0]
            assert -N * lowest <= gap * abs(result.value)
            assert result.value - result.bound <= gap * abs(result.value)
    return seen[-1]


@settings(max_examples=4)
@given(seed=seeds, cluster=st.sampled_from([1.0, 1e-3, 1e-9]))
def test_with_clustered_eigenvalues(eigensolver, device, seed, cluster):
    result = solve_and_check(*planted(seed, cluster=cluster), gap=1e-5, device=device)
    assert result.certified


@settings(max_examples=4)
@given(seed=seeds, max_rank=st.integers(1, 3))
def test_at_a_local_minimum_of_too_low_a_rank(eigensolver, seed, max_rank):
    C, optimum = planted(seed)
    low = solve_and_check(C, optimum, max_rank=max_rank)
    assert (low.status, low.rank) == ("rank", max_rank)
    assert low.bound > -np.inf
    result = solve_and_check(C, optimum, start=low.factor)
    assert (result.certified, result.rank) == (True, 4)
    assert ("probabilistic" in result.reason) == (eigensolver == "lanczos")


@settings(max_examples=3)
@given(seed=seeds)
def test_in_float32(eigensolver, device, seed):
    assert solve_and_check(*planted(seed), gap=1e-3, dtype=torch.float32, device=device).certified
    assert solve_and_check(*planted(seed), gap=1e-7, dtype=torch.float32, device=device).status == "precision"


@settings(max_examples=4)
@given(seed=seeds, most=st.integers(0, 12))
def test_when_the_iterations_run_out(eigensolver, seed, most):
    result = solve_and_check(*planted(seed), max_iterations=most)
    assert (result.status, result.iterations) == ("iterations", most)


@settings(max_examples=4)
@given(seed=seeds, depth=st.sampled_from([3e-6, 1e-4]))
def test_at_a_stationary_point_whose_cluster_hides_one_lower_eigenvalue(eigensolver, seed, depth):
    rng = np.random.default_rng(seed)
    basis = torch.from_numpy(np.linalg.qr(rng.standard_normal((N, N)))[0])
    values = torch.from_numpy(np.r_[1 - depth, 1 + 1e-8 * np.arange(20), rng.uniform(2, 9, N - 21)])
    C = basis * values @ basis.T
    result = qt.optim.minimize_psd(
        lambda L: (L * (C @ L)).sum(), N, trace=1, start=basis[:, 1:3], max_iterations=0
    )
    assert not result.certified
    assert 1 - 4 * depth < result.bound <= 1 - depth


@given(seed=seeds, steps=st.sampled_from([3, 30, 3000]), lowest=st.sampled_from([-1e-2, -2e-6, 0.0]))
def test_lanczos_bounds_the_lowest_eigenvalue_however_early_it_stops(monkeypatch, dtype, seed, steps, lowest):
    monkeypatch.setattr(spectrum, "_MOST_STEPS", min(steps, 600))
    rng = np.random.default_rng(seed)
    values = torch.from_numpy(np.r_[lowest, 1e-7 * rng.random(30), rng.uniform(0.01, 1, 2000)]).to(dtype)
    domain = Domain(len(values), values)
    domain.generator = rng
    found = spectrum.lanczos_spectrum(lambda V: values[:, None] * V, domain, 1, wanted=-1e-6, negative=-1e-6)
    assert found.bound <= lowest
    if steps == 3000 and dtype == torch.float64:
        assert found.bound >= min(4 * lowest, -1e-6)


@pytest.mark.parametrize("units", [1e2, 1e3, 1e4])
@pytest.mark.parametrize("seed", range(3))
def test_a_row_in_other_units_excuses_no_error(units, seed):
    A = torch.from_numpy(np.random.default_rng(seed).standard_normal((5, 5)))
    A, scales = A + A.T, torch.tensor([units, 1, 1, 1, 1], dtype=torch.float64)
    result = qt.optim.minimize_psd(lambda L: (scales[:, None] * L @ L.T * scales - A).square().sum(), 5)
    optimum = torch.linalg.eigvalsh(A).clamp_max(0).square().sum().item()
    assert result.certified or units > 100
    assert not result.certified or result.value == pytest.approx(optimum, rel=1e-5)


def test_a_steep_cost_is_not_taken_for_zero():
    result = qt.optim.minimize_psd(lambda L: (L @ L.T - 100 * torch.eye(20)).cosh().sum(), 20, diagonal=100)
    assert (result.certified, result.value) == (True, pytest.approx(400))


def test_a_large_gradient_in_one_row_excuses_no_fall_in_another():
    def cost(L):
        return 1e8 * L[0] @ L[0] + (L[1] @ L[1] - 1).square() + 1  # 2 at zero, where S = diag(1e8, −2)

    result = qt.optim.minimize_psd(cost, 2, start=torch.zeros(2, 1), max_iterations=0)
    assert (result.value, result.certified) == (2, False)
