"""A step between orthonormal matrices on a GPU: in the point's own precision, and reading no value.

Consumer cards are 64 times slower in float64, Apple's have none, and a read waits for all queued work. So
nothing here can check its accuracy and try again. It bounds its input instead.
"""

import torch
from torch import Tensor

from quotorch._torch.products import gram_of, product
from quotorch.manifolds._kernels.cholesky_qr import CholeskyQR
from quotorch.manifolds._linalg import identity_like, inverse_cholesky_factor, shortened


class BranchFreeQR(CholeskyQR):
    def retract_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        """The step is cut to a norm of ε^(−1/3), which is 203 in float32.

        That bounds the condition number of x + step. So long a step already turns x by nearly a right angle.
        """
        super().retract_(
            shortened(direction * length, torch.finfo(self.x.dtype).eps ** (-1 / 3)), 1.0, *carried
        )

    def _write_q_factor_(self, y: Tensor) -> None:
        """Cholesky QR twice over: the first pass makes y well-conditioned, and the second orthonormal.

        The first pass's shift keeps it from failing on a weight that was overwritten. A pass that fails all
        the same changes nothing.
        """
        identity = identity_like(y)
        for shift in (8 * torch.finfo(y.dtype).eps * y.shape[-1] ** 0.5, 0.0):
            gram = gram_of(y)
            inverse, failed = inverse_cholesky_factor(gram * (1 + shift * identity) if shift else gram)
            correction = torch.where(failed[..., None, None] == 0, inverse - identity, 0)
            # The second correction is so small that the rounding of its product doesn't matter.
            y = y + (product(y, correction) if shift else y @ correction)
        self.x.copy_(y)
