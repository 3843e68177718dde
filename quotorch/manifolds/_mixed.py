"""The step of `precision="mixed"`: the point stays in float32, and its corrections are found in bfloat16.

For a step D from an orthonormal U, (U + D)ᵀ(U + D) = I + E, where E = MᵀD + DᵀM and M = U + D/2. While E is
small, the QR factor of U + D is (U + D)(I − T) up to O(‖E‖²), with T = triu(E) − diag(E)/2. E also holds what
the rounded projection left of D's normal part, so that is corrected too.

The errors of such steps add up unseen. So each step adds an estimate of its own to an account in the
optimizer's state, and an exact step is taken instead whenever the account would be overdrawn.
"""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from quotorch._device import has_fast_bfloat16, products_are_exact, reads_are_free
from quotorch._protocols import Stepper
from quotorch.manifolds._linalg import product, times

_MOST_IN_A_ROW = 15
_ALLOWED_DRIFT = 6e-5  # of any entry of UᵀU − I, by the estimate
_ROUNDING = 2.0**-7  # four roundings to bfloat16 go into an entry of E, or of the correction
LEAST_WORK = 2**22  # n·p² over a batch. Below it, converting costs more than the products save.


class ExactStepper(Stepper, Protocol):
    """As `OrthonormalStepper`."""

    x: Tensor
    turns_vectors: bool

    def normal_part(self, overlap: Tensor) -> tuple[Tensor, float]: ...


def mixing_pays(x: Tensor) -> bool:
    fits = x.dtype == torch.float32 and reads_are_free(x) and x.numel() * x.shape[-1] >= LEAST_WORK
    return fits and products_are_exact(x) and has_fast_bfloat16()


class MixedStepper:
    """A `RememberingStepper` that falls back on an exact one."""

    def __init__(self, exact: ExactStepper) -> None:
        self.exact, self.x, self.narrow = exact, exact.x, exact.x.bfloat16()
        self.gradient, self.mean_square = exact.gradient, exact.mean_square
        self._account: Tensor | None = None

    def remember_in(self, entry: Callable[[str, Tensor], Tensor]) -> None:
        # Since the last exact step: the steps, the squares of their random errors, and their other errors.
        self._account = entry("drift_account", self.x.new_empty(*self.x.shape[:-2], 3))

    def project_(self, u: Tensor) -> Tensor:
        normal, share = self.exact.normal_part(product(self.narrow.mT, u.bfloat16()))
        return u.sub_(times(self.narrow, normal), alpha=share)

    def move_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        if self._account is None or not self._moved_cheaply(self._account, direction, float(length), carried):
            self.exact.move_(direction, length, *carried)
            if self._account is not None:
                self._account.zero_()

    def _moved_cheaply(
        self, account: Tensor, direction: Tensor, length: float, carried: tuple[Tensor, ...]
    ) -> bool:
        steps, squares, others = account.reshape(-1, 3).amax(0).tolist()
        if not steps < _MOST_IN_A_ROW:
            return False
        middle, narrow = torch.add(self.x, direction, alpha=length / 2).bfloat16(), direction.bfloat16()
        half = product(middle.mT, narrow)
        excess = torch.add(half, half.mT).float().mul_(length)
        column = torch.linalg.vector_norm(excess, dim=-1).max().item()
        squares += (_ROUNDING * length * max(_largest(half), _largest(narrow))) ** 2
        others += column * column + _ROUNDING / 2 * _largest(excess)
        if not math.sqrt(squares) + others <= _ALLOWED_DRIFT:  # or it is NaN
            return False
        excess.diagonal(dim1=-2, dim2=-1).mul_(0.5)
        triangle = excess.triu_().bfloat16()
        self.x.add_(direction, alpha=length).sub_(times(middle, triangle))
        for vector in carried if self.exact.turns_vectors else ():
            vector.sub_(times(vector.bfloat16(), triangle))
        account.copy_(torch.tensor([steps + 1, squares, others]))
        return True


def _largest(a: Tensor) -> float:
    low, high = (a.mT if a.stride(-2) == 1 else a).aminmax()
    return max(-low.item(), high.item())
