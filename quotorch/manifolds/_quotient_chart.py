"""The quotient's `Chart`s for `minimize`. As in the optimizers' steps, nothing is projected.

For a cost of LLᵀ, the gradient is SL for a symmetric S, and the Hessian maps u to about κ·uG + Su, where κ is
the cost's curvature. So the default metric's preconditioner is (G + I·η/κ)⁻¹, with η = ‖∇G^(−1/2)‖ ≈ ‖S‖.
That suits both exact fits, where S vanishes, and best points of lower rank, where it does not. κ is measured
along the steps taken, so scaling the cost changes no step.
"""

import math

import torch
from torch import Tensor

from quotorch._flat_chart import FlatChart
from quotorch._precision import widest
from quotorch.manifolds._gram import eigh_of_gram
from quotorch.manifolds._linalg import gram_of, identity_like, times
from quotorch.manifolds._matrix import rank_threshold

_RECENT = 0.25  # the last step's weight in the running geometric mean of κ


class QuotientChart(FlatChart):
    """The chart under the Euclidean metric. It is flat, except that a step keeps the full rank."""

    def retract(self, u: Tensor, length: float) -> Tensor:
        return _with_full_rank(super().retract(u, length))


class ScaleInvariantChart(QuotientChart):
    preconditions = True

    def precondition(self, covector: Tensor) -> Tensor:
        return times(covector, gram_of(self.x))


class PreconditionedChart(QuotientChart):
    preconditions = True

    def __init__(self, x: Tensor, euclidean: Tensor, previous: "PreconditionedChart | None") -> None:
        super().__init__(x, euclidean)
        wide, limits = widest(x), torch.finfo(x.dtype)
        self._basis = eigh_of_gram(wide)[1]
        # The roots of G's eigenvalues, computed from L. G has lost its small eigenvalues to rounding, and η
        # divides by their roots.
        lengths = torch.linalg.vector_norm(wide @ self._basis, dim=-2, keepdim=True)
        longest = lengths.amax(-1, keepdim=True).clamp_min(limits.tiny**0.25)
        lengths = torch.maximum(lengths, rank_threshold(x) * longest)
        self._values, self._least = lengths.square(), limits.eps * longest.square()
        self._turned = widest(euclidean) @ self._basis
        self._damping = torch.linalg.vector_norm(self._turned / lengths, dim=(-2, -1), keepdim=True)
        if previous is None:  # measure κ as if a step had led here from zero
            self.curvature = self._measured_curvature(x, euclidean) or 1.0
        else:
            latest = self._measured_curvature(x - previous.x, euclidean - previous.differential)
            self.curvature = previous.curvature ** (1 - _RECENT) * (latest or previous.curvature) ** _RECENT
        self._inverse = (self._basis / self._shifted(self._damping / self.curvature)) @ self._basis.mT

    def precondition(self, covector: Tensor) -> Tensor:
        return times(widest(covector), self._inverse).to(covector.dtype)

    def gradient(self) -> Tensor:
        """The gradient, damped by η as in the optimizers.

        Undamped, it would not vanish at a best point of lower rank.
        """
        return (self._turned / self._shifted(self._damping) @ self._basis.mT).to(self.x.dtype)

    def _shifted(self, damping: Tensor) -> Tensor:
        return self._values + torch.maximum(damping, self._least)

    def _measured_curvature(self, step: Tensor, change: Tensor) -> float | None:
        scaled = widest(step) @ self._basis * self._values
        ratio = (torch.linalg.vector_norm(widest(change)) / torch.linalg.vector_norm(scaled)).item()
        return ratio if 0 < ratio < math.inf else None


def _with_full_rank(y: Tensor) -> Tensor:
    """Hold singular values just above rounding noise, so that a best point of lower rank is a valid point."""
    wide, least = widest(y), 2 * rank_threshold(y)
    gram = gram_of(wide)
    margin = max(least * least, 256 * torch.finfo(wide.dtype).eps) * torch.linalg.matrix_norm(
        gram, keepdim=True
    )
    failed = torch.linalg.cholesky_ex(torch.addcmul(gram, margin, identity_like(gram), value=-1)).info
    if not failed.any() or not gram.isfinite().all():
        return y
    left, singular, right = torch.linalg.svd(wide, full_matrices=False)
    floor = (least * singular[..., :1]).clamp_min(torch.finfo(y.dtype).tiny ** 0.5)
    return (wide + (left * (floor - singular).clamp_min(0).unsqueeze(-2)) @ right).to(y.dtype)
