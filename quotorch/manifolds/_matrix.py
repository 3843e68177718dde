"""What the manifolds of tall full-rank matrices have in common."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import geoopt
import torch
from geoopt.utils import size2shape
from torch import Tensor

from quotorch._precision import widest, working_dtype
from quotorch.manifolds._qr import householder_q

Verdict = tuple[bool, str | None]


class TallMatrices(geoopt.Manifold):
    ndim = 2
    reversible = False
    _takes_complex = False

    def random(
        self,
        *size: Any,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """A point with uniformly distributed orthonormal columns, the best-conditioned start."""
        shape = size2shape(*size)
        self._assert_check_shape(shape, "x")
        dtype = dtype or torch.get_default_dtype()
        if not self._takes(dtype):
            raise ValueError(f"dtype is {dtype}: {self._dtype_remedy()}")
        noise = torch.randn(shape, dtype=working_dtype(dtype), device=device, generator=generator)
        return geoopt.ManifoldTensor(self._from_noise(noise).to(dtype).contiguous(), manifold=self)

    def likeness(self) -> Hashable:
        """Equal for manifolds whose points can take a step as one batch. A subclass may hold more state."""
        return (self.name, self.extra_repr()) if type(self).__module__.startswith("quotorch.") else None

    def _from_noise(self, noise: Tensor) -> Tensor:
        return householder_q(noise)

    def _takes(self, dtype: torch.dtype) -> bool:
        complex_ = dtype in (torch.complex64, torch.complex128)
        return dtype.is_floating_point or (complex_ and self._takes_complex)

    def _dtype_remedy(self) -> str:
        if self._takes_complex:
            return "use a floating-point type, complex64 or complex128"
        return (
            f"{self.name} needs a real floating-point type, and only Stiefel and Grassmann take complex ones"
        )

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if len(shape) < 2 or 0 in shape:
            return False, f"`{name}` has shape {tuple(shape)}: give an (n, p) matrix, or a batch of them"
        n, p = shape[-2:]
        if p > n:
            return False, (
                f"`{name}` has shape {tuple(shape)}, so p = {p} exceeds n = {n}: "
                "points are tall, so transpose it or use fewer columns"
            )
        return True, None

    def _check_full_rank(self, x: Tensor) -> Verdict:
        if not self._takes(x.dtype):
            return False, f"`x` has dtype {x.dtype}: {self._dtype_remedy()}"
        if not x.isfinite().all():
            return False, "`x` holds NaN or infinity: start from a finite point, or lower the learning rate"
        singular = torch.linalg.svdvals(widest(x.detach()))
        p = x.shape[-1]
        rank = int((singular > rank_threshold(x) * singular[..., :1]).sum(-1).min())
        if rank < p:
            return False, (
                f"`x` is rank-deficient, with rank {rank} for p = {p} columns: "
                "start from `manifold.random(n, p)`, add a little noise, or use fewer columns"
            )
        return True, None

    def _require_full_rank(self, x: Tensor) -> None:
        self._assert_check_shape(x.shape, "x")
        ok, reason = self._check_full_rank(x)
        if not ok:
            raise ValueError(reason)


def rank_threshold(x: Tensor) -> float:
    """The share of the largest singular value under which another one is rounding noise."""
    return torch.finfo(working_dtype(x.dtype)).eps * max(4.0, math.sqrt(x.shape[-1]))


def rounding_allowance(x: Tensor) -> float:
    """What storing a point in its dtype costs a check, so that 16-bit points can pass at all."""
    return 2 * torch.finfo(x.dtype).eps
