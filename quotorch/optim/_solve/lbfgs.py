"""Limited-memory BFGS in compact form (Byrd, Nocedal and Schnabel, 1994).

With the past steps and changes of the gradient as the rows of S and Y, R = triu(SYᵀ), D = diag(SYᵀ) and
the chart's preconditioner P, the inverse Hessian's product with g is four products of a matrix and a vector:

    a = R⁻¹Sg,   r = γP(g − Yᵀa),   Hg = r + SᵀR⁻ᵀ(Da − Yr).

The pairs are never transported: only the result is projected onto the tangent space. The small algebra
is NumPy's, in float64 on the host, where a call costs a fraction of torch's.
"""

import numpy as np
import torch
from torch import Tensor

from quotorch.optim._solve.line_search import Step, search
from quotorch.optim._solve.problem import Iterate
from quotorch.optim._solve.scalars import root_of_dot
from quotorch.optim._solve.variables import Space


class _Rows:
    """The matrix S or Y. Rows not yet written are zero.

    Its products pass through one buffer, whose memory NumPy shares. That has room for two more numbers, so
    that one wait for a GPU fetches them too.
    """

    def __init__(self, space: Space, count: int) -> None:
        self.matrix = torch.zeros(count, sum(space.sizes), dtype=space.dtype, device=space.device)
        self.rows, self.transposed = self.matrix.unbind(), self.matrix.T
        self.host = torch.zeros(count + 2, dtype=space.dtype, device="cpu")
        self.shared = self.host.numpy()
        self.buffer = self.host.to(space.device)
        self.weights, self.more = self.buffer[:count], self.buffer[count:].unbind()

    def times(self, u: Tensor, *pairs: tuple[Tensor, Tensor]) -> np.ndarray:
        """The product with `u`, followed by the dot products of these pairs."""
        torch.mv(self.matrix, u, out=self.weights)
        for pair, place in zip(pairs, self.more, strict=False):
            torch.dot(*pair, out=place)
        if self.buffer is not self.host:
            self.host.copy_(self.buffer)
        return self.shared[: len(self.rows) + len(pairs)].astype(np.float64)

    def added_to(self, u: Tensor, weights: np.ndarray, factor: float) -> Tensor:
        """factor · (u + the weighted sum of the rows)."""
        self.shared[:-2] = weights
        if self.buffer is not self.host:
            # CUDA takes its copy of memory that is not pinned before it returns.
            self.buffer.copy_(self.host, non_blocking=self.buffer.is_cuda)
        return torch.addmv(u, self.transposed, self.weights, beta=factor, alpha=factor)


class LBFGS:
    patience = 30

    def __init__(self, space: Space, memory: int) -> None:
        self.steps, self.changes = _Rows(space, memory), _Rows(space, memory)
        self.inverse = np.zeros((memory, memory))  # R⁻¹, in the order of the rows, which are reused in a ring
        self.curvatures, self.slopes = np.zeros((2, memory))  # D and Sg
        self.scale = 1.0  # γ
        self.stored = 0

    def step(self, at: Iterate) -> Iterate | None:
        found = None
        if self.stored:
            found = search(at, at.tangent_(self._direction(at)), 1.0, flatness=0.9)
        if found is None:
            self._forget()
            found = search(at, at.steepest_descent(), 1.0, flatness=0.9)
        if found is None:
            return None
        self._remember(at, found)
        return found.end

    def _forget(self) -> None:
        if self.stored:
            self.stored = 0
            self.inverse[:] = self.slopes[:] = 0
            self.steps.matrix.zero_()
            self.changes.matrix.zero_()

    @np.errstate(all="ignore")  # an overflow gives a direction that the line search refuses
    def _direction(self, at: Iterate) -> Tensor:
        """The quasi-Newton direction −Hg."""
        a = self.inverse @ self.slopes
        r = at.precondition(self.changes.added_to(at.differential, -a, self.scale))
        return self.steps.added_to(r, (self.curvatures * a - self.changes.times(r)) @ self.inverse, -1.0)

    @np.errstate(all="ignore")
    def _remember(self, start: Iterate, step: Step) -> None:
        end, row = step.end, self.stored % len(self.slopes)
        curvature = step.length * (step.last_slope - step.first_slope)
        if not curvature > 0:  # such a pair would make the inverse Hessian indefinite
            self.slopes = self.steps.times(end.differential)
            return
        self.stored += 1
        torch.mul(step.direction, step.length, out=self.steps.rows[row])
        change = torch.sub(end.differential, start.differential, out=self.changes.rows[row])
        of_change = change, end.precondition(change)
        of_gradient = end.differential, end.inverse_metric(end.differential)
        products = self.steps.times(end.differential, of_change, of_gradient)
        root = root_of_dot(*of_change, products[-2])
        end.gradient_norm = root_of_dot(*of_gradient, products[-1])
        self.scale = curvature / root / root if root > 0 else 0.0
        if not 0 < self.scale < end.problem.longest:
            self._forget()
            return
        before, self.slopes = self.slopes, products[:-2]
        # Dropping the oldest pair removes R's first row and column, and so R⁻¹'s too. The new pair then adds
        # a last column to each. R's is Sy, where y is the new change of the gradient.
        self.inverse[row] = self.inverse[:, row] = 0
        self.inverse[:, row] = self.inverse @ (before - self.slopes) / curvature
        self.inverse[row, row] = 1 / curvature
        self.curvatures[row] = curvature
