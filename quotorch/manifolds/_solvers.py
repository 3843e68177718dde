"""The p×p algebra of a projected step on the quotient.

An eigendecomposition is slow, and makes a GPU wait, so these solvers avoid it where they can.
"""

from typing import Protocol

import torch
from torch import Tensor

from quotorch._device import may_check_results
from quotorch.manifolds._gram import FLOAT32_CONDITION, Gram
from quotorch.manifolds._linalg import gram_of, identity_like, inverse_cholesky_factor

_DOUBLINGS = 20  # enough for A's condition number to reach 10¹⁰. Weaker directions are damped.


class Solver(Protocol):
    """The two operations that a step needs. `Gram` documents them."""

    def power(self, exponent: int) -> Tensor: ...

    def rotation(self, overlap: Tensor, exponent: int) -> Tensor: ...


def solver_at(x: Tensor, exponent: int) -> Solver:
    if x.is_mps:
        raise NotImplementedError(
            "gradient='projected' needs float64, which Apple's GPUs lack: use the default"
        )
    if not may_check_results(x):
        return _Doubling(x)
    if exponent == 1:
        gram = gram_of(x)
        inverse, failed = _inverse(gram)
        condition = gram.abs().sum(-1).amax(-1) * inverse.abs().sum(-1).amax(-1)  # a generous upper bound
        if condition.max().item() < 4 * FLOAT32_CONDITION and not failed.any():
            return _Inverse(inverse)
    return Gram(x, differentiable=False)


def _inverse(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of a positive definite matrix, and a code that is zero where that succeeded."""
    half, failed = inverse_cholesky_factor(gram, identity_like(gram))
    return half @ half.mT, failed


class _Inverse:
    """The solver for the preconditioned metric, where 2GΛG = GBᵀ − BG gives Λ = (BᵀG⁻¹ − G⁻¹B)/2."""

    def __init__(self, inverse: Tensor) -> None:
        self.inverse = inverse

    def power(self, exponent: int) -> Tensor:
        return self.inverse

    def rotation(self, overlap: Tensor, exponent: int) -> Tensor:
        half = self.inverse @ overlap
        return (half.mT - half).mul_(0.5)


class _Doubling:
    """The solver that never branches on a value. It is a fixed sequence of float64 products.

    G is damped by adding ε^1.5·‖G‖ to its diagonal. That is less than `Gram`'s floor of ε, because a shift
    changes every eigenvalue, and a floor only the smallest.
    """

    def __init__(self, x: Tensor) -> None:
        gram, limits = gram_of(x.double()), torch.finfo(x.dtype)
        self.dtype = x.dtype
        self.scale = torch.linalg.matrix_norm(gram, keepdim=True).clamp_min(limits.tiny**0.5)
        self.identity = identity_like(gram)
        self.gram = gram / self.scale + max(limits.eps**1.5, 2.0**-50) * self.identity
        self.inverse = _inverse(self.gram)[0]

    def power(self, exponent: int) -> Tensor:
        return (self.gram * self.scale if exponent == 1 else self.inverse / self.scale).to(self.dtype)

    def rotation(self, overlap: Tensor, exponent: int) -> Tensor:
        b = overlap.double() / self.scale
        if exponent == 1:
            return _Inverse(self.inverse).rotation(b, 1).to(self.dtype)
        # AΛ + ΛA = Cᵀ − C, with A = G and C = B, or with A = G² and C = GB.
        a, c = (self.gram, b) if exponent == 0 else (self.gram @ self.gram, self.gram @ b)
        least = 1 / torch.linalg.matrix_norm(self.inverse, keepdim=True)
        shift = (least.sqrt() if exponent == 0 else least).clamp_min(2.0 ** (4 - _DOUBLINGS))
        return self._lyapunov(a, c.mT - c, shift).to(self.dtype)

    def _lyapunov(self, a: Tensor, right: Tensor, shift: Tensor) -> Tensor:
        """Solve AΛ + ΛA = right by Smith's sum Λ = 2μ Σₖ Tᵏ K·right·K Tᵏ.

        Here μ is the shift, K = (A + μ)⁻¹ and T = I − 2μK. Each pass doubles the number of terms. The sum
        converges fastest when μ is in the middle of A's eigenvalues, on a log scale.
        """
        k = _inverse(a + shift * self.identity)[0]
        turn, total = self.identity - 2 * shift * k, 2 * shift * k @ right @ k
        for _ in range(_DOUBLINGS):
            total, turn = total + turn @ total @ turn, turn @ turn
        return (total - total.mT) / 2
