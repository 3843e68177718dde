"""What the manifolds of tall full-rank matrices have in common."""

import math
from collections.abc import Sequence
from typing import Any

import geoopt
import torch
from geoopt.utils import size2shape
from torch import Tensor

from quotorch._geometry.manifold import Manifold, Verdict
from quotorch._torch.precision import off_mps, widest, working_dtype
from quotorch.manifolds._linalg import q_factor


class TallMatrices(Manifold):
    def random(
        self,
        *size: Any,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw a point with uniformly distributed orthonormal columns, which is the best-conditioned start.

        Args:
            *size: The shape (..., n, p), as separate numbers or as one tuple.
            dtype: The point's dtype. The default is torch's.
            device: The point's device. The default is torch's.
            generator: The source of random numbers. The default is torch's global one.

        Returns:
            A `geoopt.ManifoldTensor` on this manifold.
        """
        shape = size2shape(*size)
        self._assert_check_shape(shape, "x")
        dtype = dtype or torch.get_default_dtype()
        if not self._takes(dtype):
            raise ValueError(f"dtype is {dtype}: {self._dtype_remedy()}")
        noise = torch.randn(shape, dtype=working_dtype(dtype), device=device, generator=generator)
        return geoopt.ManifoldTensor(
            self._from_noise(off_mps(noise)).to(noise.device, dtype).contiguous(), manifold=self
        )

    def _from_noise(self, noise: Tensor) -> Tensor:
        return q_factor(noise)

    def _takes(self, dtype: torch.dtype) -> bool:
        complex_ = dtype in (torch.complex64, torch.complex128)
        return dtype.is_floating_point or (complex_ and self.takes_complex)

    def _dtype_remedy(self) -> str:
        if self.takes_complex:
            return "use a floating-point type, complex64 or complex128"
        return f"{self.name} needs a real floating-point type: only Stiefel and Grassmann take complex ones"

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
        singular = torch.linalg.svdvals(widest(off_mps(x.detach())))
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
    """A singular value below this share of the largest one is rounding noise."""
    return torch.finfo(working_dtype(x.dtype)).eps * max(4.0, math.sqrt(x.shape[-1]))


def rounding_allowance(x: Tensor) -> float:
    """The extra tolerance that a check gives for rounding to x's dtype. 16-bit points need it to pass."""
    return 2 * torch.finfo(x.dtype).eps
