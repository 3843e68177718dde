"""The step of `precision="mixed"`: the point stays in float32, and its corrections are found in bfloat16.

For a step D from an orthonormal U, (U + D)ᵀ(U + D) = I + E, where E = MᵀD + DᵀM and M = U + D/2. While E is
small, the QR factor of U + D is (U + D)(I − T) up to O(‖E‖²), with T = triu(E) − diag(E)/2. E also holds what
the rounded projection left of D's normal part, so that is corrected too.

The errors of such steps add up unseen. So each step adds an estimate of its own to a sum in the optimizer's
state, and an exact step is taken instead when the estimated drift would exceed 1e-4. The estimate
takes roundings to be independent. They aren't for a Hadamard matrix or a repeated gradient, so the rows of M
and D are first scaled by pseudo-random factors, which cancel in the product.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from quotorch._geometry.steps import State
from quotorch._torch.products import product
from quotorch.manifolds._kernels.cholesky_qr import CholeskyQR
from quotorch.manifolds._orthonormal import MIXED_DRIFT

_MOST_IN_A_ROW = 15
_ROUNDING = 1.7e-3  # the root mean square of bfloat16's relative error
_DEVIATIONS = 5  # a random error stays within so many
_MOST_NORMAL = 0.95  # of a vector's norm. Past it, bfloat16's error would swamp the tangent part.


class MixedPrecision(CholeskyQR):
    tolerance = 0.02

    def __init__(self, exact: CholeskyQR, state: State) -> None:
        super().__init__(exact.manifold, exact.x)
        self.exact, self.narrow = exact, exact.x.bfloat16()
        # Since the last exact step: the steps, the squares of their random errors, and their other errors.
        self.drift = state("drift_account", self.x.new_empty(*self.x.shape[:-2], 3))

    def project_(self, u: Tensor) -> Tensor:
        normal = self.manifold._not_tangent(product(self.narrow.mT, u.bfloat16()))
        if (_norm(normal.float()) > _MOST_NORMAL * _norm(u)).any():  # as near an optimum
            return self.exact.project_(u)
        return u.sub_(product(self.narrow, normal))

    def retract_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        if not self._moved_cheaply(direction, float(length), carried):
            self.exact.retract_(direction, length, *carried)
            self.drift.zero_()

    def _moved_cheaply(self, direction: Tensor, length: float, carried: tuple[Tensor, ...]) -> bool:
        steps, squares, others = self.drift.reshape(-1, 3).amax(0).tolist()
        if not steps < _MOST_IN_A_ROW:
            return False
        left, right, unscale, common = _dithers(self.x.shape[-2])[int(steps)]
        middle = torch.add(self.x, direction, alpha=length / 2).mul_(left).bfloat16()
        half = product(middle.mT, (direction * right).bfloat16()).float().mul_(length / common)
        excess = half + half.mT
        # An entry of E holds four roundings of the factors, and two of the product.
        squares += _ROUNDING**2 * (4 * (length * _largest(direction)) ** 2 + 2 * _largest(half) ** 2)
        # The correction leaves out terms of the sizes E² and MᵀD·E, and is rounded too.
        longest = _longest_row(excess)
        others += longest * (longest + _longest_row(half)) + 4 * _ROUNDING * _largest(excess)
        if not _DEVIATIONS * math.sqrt(squares) + others <= MIXED_DRIFT:  # or it is NaN
            return False
        excess.diagonal(dim1=-2, dim2=-1).mul_(0.5)
        triangle = excess.triu_().bfloat16()
        self.x.add_(direction, alpha=length).addcmul_(product(middle, triangle), unscale, value=-1)
        for vector in carried if self.turns_vectors else ():
            vector.sub_(product(vector.bfloat16(), triangle))
        self.drift.copy_(torch.tensor([steps + 1, squares, others]))
        return True


@functools.lru_cache
def _dithers(rows: int) -> list[tuple[Tensor, Tensor, Tensor, float]]:
    """For each step in a row: the factors of M's rows and of D's, the first's inverses, and their product."""
    random = np.random.default_rng(0)
    scales = torch.from_numpy(2 ** random.random((_MOST_IN_A_ROW, rows, 1), dtype=np.float32))
    products = (2 ** random.random(_MOST_IN_A_ROW)).tolist()
    return [(left, common / left, 1 / left, common) for left, common in zip(scales, products, strict=True)]


def _norm(a: Tensor) -> Tensor:
    return torch.linalg.vector_norm(a, dim=(-2, -1))


def _longest_row(a: Tensor) -> float:
    return torch.linalg.vector_norm(a, dim=-1).max().item()


def _largest(a: Tensor) -> float:
    low, high = (a.mT if a.stride(-2) == 1 else a).aminmax()
    return max(-low.item(), high.item())
