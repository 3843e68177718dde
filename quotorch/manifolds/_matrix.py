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
        noise = torch.randn(shape, dtype=working_dtype(dtype), device=device, generator=generator)
        return geoopt.ManifoldTensor(householder_q(noise).to(dtype).contiguous(), manifold=self)

    def likeness(self) -> Hashable:
        """Equal for manifolds whose points can take a step as one batch. A subclass may hold more state."""
        return (self.name, self.extra_repr()) if type(self).__module__.startswith("quotorch.") else None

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
        if not x.is_floating_point():
            return False, f"`x` has dtype {x.dtype}: convert it to a real floating-point type"
        if not x.isfinite().all():
            return False, "`x` holds NaN or infinity: start from a finite point, or lower the learning rate"
        singular = torch.linalg.svdvals(widest(x.detach()))
        p = x.shape[-1]
        noise = torch.finfo(working_dtype(x.dtype)).eps * max(4.0, math.sqrt(p))
        rank = int((singular > noise * singular[..., :1]).sum(-1).min())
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


def rounding_allowance(x: Tensor) -> float:
    """What storing a point in its dtype costs a check, so that 16-bit points can pass at all."""
    return 2 * torch.finfo(x.dtype).eps
