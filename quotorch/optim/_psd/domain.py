"""The matrices X that are allowed, as a manifold of factors U with X = DUUᵀD for a fixed diagonal D.

A given diagonal, identity blocks and a given trace are one case. Reshaped into a batch of matrices, U has
orthonormal rows in each: n matrices of one row, n/d of d rows, or one whose single row holds all of U.
"""

import math
from collections.abc import Callable
from typing import Any

import geoopt
import numpy as np
import torch
from torch import Tensor

from quotorch._util.checks import check_count, check_positive
from quotorch.manifolds import Oblique, Quotient, Stiefel


class Domain:
    """Every positive semidefinite X.

    Attributes:
        trace: that of UUᵀ, if it is known.
        groups: the number of matrices in the batch.
        block: the size of the identity blocks, and so the least rank.
        scale: the diagonal of D.
    """

    trace: float | None = None
    block = groups = 1

    def __init__(self, n: int, like: Tensor, scale: Tensor | float = 1.0) -> None:
        self.n, self.like, self.scale = n, like, scale
        self.generator = np.random.default_rng(0)

    def noise(self, width: int) -> Tensor:
        """A normal matrix that is the same on every device, and leaves torch's generator alone."""
        return torch.from_numpy(self.generator.standard_normal((self.n, width))).to(self.like)

    def random(self, width: int, length: float) -> Tensor:
        """A feasible factor, of about this norm where that is free."""
        return self.nearest(self.noise(width) * (length / math.sqrt(self.n * width)))

    def nearest(self, U: Tensor) -> Tensor:
        return U

    def parameter(self, U: Tensor) -> Tensor:
        return geoopt.ManifoldParameter(U.contiguous(), manifold=Quotient())

    def factor(self, parameter: Tensor) -> Tensor:
        return parameter

    def multiplier_term(self, U: Tensor, GU: Tensor) -> Callable[[Tensor], Tensor]:
        """V ↦ ΛV, for the multipliers Λ of the domain's constraints that bring GU − ΛU nearest to zero."""
        return torch.zeros_like


class OrthonormalGroups(Domain):
    def __init__(self, n: int, like: Tensor, scale: Tensor | float, *, groups: int, block: int) -> None:
        super().__init__(n, like, scale)
        self.groups, self.block, self.trace = groups, block, groups * block
        self.manifold = Oblique(dim=-2) if block == 1 else Stiefel()

    def nearest(self, U: Tensor) -> Tensor:
        return self.factor(self.manifold.projx(self._point(U)))

    def parameter(self, U: Tensor) -> Tensor:
        return geoopt.ManifoldParameter(self._point(U).contiguous(), manifold=self.manifold)

    def factor(self, parameter: Tensor) -> Tensor:
        return parameter.mT.reshape(self.n, -1)

    def multiplier_term(self, U: Tensor, GU: Tensor) -> Callable[[Tensor], Tensor]:
        overlaps = self._point(U).mT @ self._point(GU)
        multipliers = (overlaps + overlaps.mT) / 2
        times = torch.mul if self.block == 1 else torch.matmul
        return lambda V: self.factor(times(self._point(V), multipliers))

    def _point(self, U: Tensor) -> Tensor:
        return U.reshape(self.groups, self.block, -1).mT


def domain_of(n: int, like: Tensor, *, diagonal: Any, blocks: int | None, trace: float | None) -> Domain:
    if sum(one is not None for one in (diagonal, blocks, trace)) > 1:
        raise ValueError("give only one of diagonal, blocks and trace: put anything more into equalities")
    if trace is not None:
        check_positive("trace", trace := trace.item() if isinstance(trace, Tensor) else trace)
        return OrthonormalGroups(n, like, math.sqrt(trace), groups=1, block=1)
    if blocks is not None:
        check_count("blocks", blocks)
        if n % blocks:
            raise ValueError(f"blocks is {blocks}, which does not divide n = {n}: give the size of one block")
        return OrthonormalGroups(n, like, 1.0, groups=n // blocks, block=blocks)
    if diagonal is None:
        return Domain(n, like)
    entries = torch.as_tensor(diagonal, dtype=like.dtype, device=like.device).detach()
    if entries.shape not in ((), (n,)) or not (entries.isfinite() & (entries > 0)).all():
        raise ValueError(
            f"diagonal must be one finite number above zero, or {n} of them: no positive semidefinite matrix "
            "has a negative one, and a row with a zero can be left out"
        )
    return OrthonormalGroups(n, like, entries.sqrt().reshape(-1, 1), groups=n, block=1)
