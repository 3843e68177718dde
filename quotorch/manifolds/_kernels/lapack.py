"""Direct LAPACK calls for a small real matrix on the CPU, where torch's overhead exceeds the arithmetic."""

from operator import attrgetter
from typing import Any

import numpy as np
import torch
from scipy.linalg import get_lapack_funcs
from torch import Tensor

from quotorch._geometry.steps import FORMULAS
from quotorch._torch.products import product
from quotorch.manifolds._kernels.cholesky_qr import MOST_AMPLIFICATION, CholeskyQR
from quotorch.manifolds._kernels.damping import CholeskyDamping

_LAPACK = {
    np.dtype(kind).itemsize: get_lapack_funcs(("potrf", "trtri", "lange"), dtype=kind) for kind in "fd"
}


class LapackQR(CholeskyQR):
    """Even a view or a new tensor takes a noticeable time here, so it makes its own once."""

    depends_on = attrgetter(*FORMULAS, "precision")

    def __init__(self, manifold: Any, x: Tensor) -> None:
        super().__init__(manifold, x)
        self.square = x.new_empty(x.shape[1], x.shape[1])
        self.scratch = torch.empty_like(x)
        self.shared = self.square.numpy().T  # in LAPACK's order, so `square` is its transpose

    def project_(self, u: Tensor) -> Tensor:
        return self._without_overlap(u, out=u)

    def tangent_gradient(self, euclidean: Tensor, decay: float) -> Tensor:
        return self._without_overlap(euclidean, out=torch.empty_like(euclidean))

    def _without_overlap(self, u: Tensor, out: Tensor) -> Tensor:
        torch.mm(self.x.T, u, out=self.square)
        if not self.turns_vectors:  # on Grassmann, all of the overlap is not tangent
            self.shared += self.shared.T
        return torch.addmm(u, self.x, self.square, alpha=-1 if self.turns_vectors else -0.5, out=out)

    def _write_q_factor_(self, y: Tensor) -> None:
        torch.mm(y.T, y, out=self.square)
        factorize, invert, norm = _LAPACK[self.shared.itemsize]
        largest = norm("M", self.shared)
        _, failed = factorize(self.shared, True, True, True)  # lower, clean and in place
        invert(self.shared, True, False, True)
        # The largest entry of yᵀy times the square of R⁻¹'s largest column sum bounds the amplification.
        column = norm("I", self.shared)
        if not failed and largest * column * column <= MOST_AMPLIFICATION:
            torch.mm(y, self.square, out=self.x)
        else:
            super()._write_q_factor_(y)


class LapackDamping(CholeskyDamping):
    depends_on = attrgetter(*FORMULAS, "damped_inverse_metric", "metric")

    def _damped(self, euclidean: Tensor) -> Tensor:
        gram = torch.mm(self.x.T, self.x).numpy()
        least = 4 * torch.finfo(self.x.dtype).eps * float(gram.trace())
        root = _inverse_root(gram, least)
        if root is not None:
            root = _inverse_root(gram, max(torch.linalg.vector_norm(torch.mm(euclidean, root)).item(), least))
        return super()._damped(euclidean) if root is None else product(euclidean, torch.mm(root, root.T))


def _inverse_root(gram: np.ndarray, shift: float) -> Tensor | None:
    """The R⁻¹ of gram + shift·I = RᵀR, or None if the dtype's range or precision is too small for it."""
    if not 1e-15 < shift < 1e15:
        return None
    factorize, invert, _ = _LAPACK[gram.itemsize]
    shifted = gram.copy()
    shifted.flat[:: len(gram) + 1] += shift
    r, failed = factorize(shifted.T, overwrite_a=True)
    return None if failed else torch.from_numpy(invert(r, overwrite_c=True)[0])
