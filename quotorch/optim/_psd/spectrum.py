"""A lower bound on the lowest eigenvalue of a symmetric operator S, and directions in which S is negative.

For large n it comes from Lanczos's method. A Ritz value is no such bound, as it lies above its eigenvalue.
But let the start be a random unit vector, with the component γ along the lowest eigenvector, and let the pⱼ
be the method's orthonormal polynomials. If the lowest eigenvalue is under σ, and all Ritz values are above σ,
then γ²·Σ pⱼ(σ)² ≤ 1. So once that sum is huge, either σ is a bound or γ is improbably small, however the
eigenvalues cluster (after van Dorsselaer, Hochstenbach and van der Vorst, 2000).
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from quotorch.optim._psd.domain import Domain
from quotorch.optim._psd.objective import Function

LARGEST_DENSE = 1200  # up to about here, a dense eigensolver is the faster
FAILURE_PROBABILITY = 1e-10  # of one bound by Lanczos's method
_MOST_STEPS = 20_000
_CHUNK = 128  # columns in one product, as a cost may need much memory for each


class Spectrum(NamedTuple):
    bound: float
    values: Tensor  # estimates from above of the lowest eigenvalues
    vectors: Tensor


def dense_spectrum(S: Function, domain: Domain, count: int) -> Spectrum:
    identity = torch.eye(domain.n, dtype=domain.like.dtype, device=domain.like.device)
    matrix = torch.cat([S(columns) for columns in identity.split(_CHUNK, dim=1)], 1)
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    rounding = (matrix - matrix.T).norm(dim=0).max() + 2 * torch.finfo(values.dtype).eps * values.abs().max()
    return Spectrum((values[0] - rounding).item(), values[:count], vectors[:, :count])


def lanczos_spectrum(S: Function, domain: Domain, count: int, *, wanted: float, negative: float) -> Spectrum:
    """Try to prove that no eigenvalue is under `wanted`. Give only the eigenpairs under `negative`."""
    start, shifts = domain.noise(1), _Shifts(wanted, domain.n)
    alphas, betas, rounding = [], [], 0.0
    for _, alpha, beta in islice(_lanczos(S, start), _MOST_STEPS):
        alphas.append(alpha)
        betas.append(beta)
        shifts.advance(alpha, beta)
        rounding = max(rounding, 4 * torch.finfo(start.dtype).eps * (abs(alpha) + beta))
        is_refuted = shifts.highest() - rounding < wanted  # then a bound within a factor of 3 will do
        if shifts.proved() >= (3 * shifts.highest() if is_refuted else wanted + rounding):
            break
    lowest = (0, min(count, len(alphas)) - 1)
    values, weights = eigh_tridiagonal(alphas, betas[:-1], select="i", select_range=lowest)
    weights = torch.from_numpy(weights[:, values < negative]).to(start)
    vectors = start.new_zeros(domain.n, weights.shape[1])
    if weights.numel():  # the basis was not kept, to save memory, so the same iteration runs again
        for row, (q, _, _) in zip(weights, _lanczos(S, start), strict=False):
            vectors.addr_(q[:, 0], row)
    return Spectrum(
        shifts.proved() - rounding, torch.from_numpy(values[values < negative]).to(start), vectors
    )


class _Shifts:
    """Candidates σ for the bound, each with Σ pⱼ(σ)². One is dropped once a Ritz value has passed it."""

    def __init__(self, wanted: float, n: int) -> None:
        self.shifts = wanted * 2.0 ** np.arange(-4, 160, 0.25)
        self.needed = math.log(2 * n / math.pi / FAILURE_PROBABILITY**2)  # P(|γ| < δ) ≤ δ√(2n/π)
        self.pivots, self.beta = np.ones_like(self.shifts), 0.0  # the last ones of T − σI
        self.log_square, self.log_sum = np.zeros((2, len(self.shifts)))

    def advance(self, alpha: float, beta: float) -> None:
        pivots = alpha - self.shifts - self.beta * (self.beta / self.pivots)
        kept = pivots > 0
        self.shifts, self.pivots, self.beta = self.shifts[kept], pivots[kept], beta
        self.log_square = self.log_square[kept] + 2 * (np.log(self.pivots) - math.log(beta or math.ulp(0.0)))
        self.log_sum = np.logaddexp(self.log_sum[kept], self.log_square)

    def highest(self) -> float:
        return float(self.shifts.max(initial=-math.inf))

    def proved(self) -> float:
        return float(self.shifts[self.log_sum > self.needed].max(initial=-math.inf))


def _lanczos(S: Function, start: Tensor) -> Iterator[tuple[Tensor, float, float]]:
    """Each vector of the basis, with the tridiagonal T's entries on its diagonal and below it."""
    q, before, beta = start / start.norm(), start, 0.0
    while True:
        rest = S(q).sub(before, alpha=beta)
        alpha = (q * rest).sum().item()
        beta = rest.sub_(q, alpha=alpha).norm().item()
        yield q, alpha, beta
        if not beta > 0:
            return
        before, q = q, rest / beta
