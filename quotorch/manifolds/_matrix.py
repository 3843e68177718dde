"""What the manifolds of tall full-rank matrices have in common."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from quotorch._geometry.manifold import Manifold, Verdict
from quotorch._torch.precision import off_mps, widest, working_dtype
from quotorch.manifolds._linalg import q_factor


class TallMatrices(Manifold):
    is_tall = True

    def _from_noise(self, noise: Tensor) -> Tensor:
        return q_factor(noise)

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
