"""Direct LAPACK calls for a small real matrix on the CPU, where torch's overhead exceeds the arithmetic."""

import numpy as np
import torch
from scipy.linalg import get_lapack_funcs
from torch import Tensor

from quotorch.manifolds._kernels.cholesky_qr import MOST_AMPLIFICATION, CholeskyQR
from quotorch.manifolds._kernels.damping import CholeskyDamping

_LAPACK = {
    np.dtype(kind).itemsize: get_lapack_funcs(("potrf", "trtri", "lange"), dtype=kind) for kind in "fd"
}


class LapackQR(CholeskyQR):
    def project_(self, u: Tensor) -> Tensor:
        return u.addmm_(self.x, self.manifold._not_tangent(torch.mm(self.x.T, u)), alpha=-1)

    def _write_q_factor_(self, y: Tensor) -> None:
        gram = torch.mm(y.T, y).numpy().T
        factorize, invert, norm = _LAPACK[gram.itemsize]
        r, failed = factorize(gram)
        inverse, _ = invert(r, overwrite_c=True)
        # The largest entry times the square of the largest column sum bounds the amplification.
        column = norm("1", inverse)
        if not failed and norm("M", gram) * column * column <= MOST_AMPLIFICATION:
            self.x.addmm_(y, torch.from_numpy(inverse), beta=0)
        else:
            super()._write_q_factor_(y)


class LapackDamping(CholeskyDamping):
    def _inverse_root(self, gram: Tensor, shift: Tensor) -> Tensor:
        factorize, invert, _ = _LAPACK[gram.itemsize]
        shifted = gram.numpy().copy()
        shifted.flat[:: len(shifted) + 1] += shift.item()
        r, failed = factorize(shifted.T, overwrite_a=True)
        return (
            super()._inverse_root(gram, shift) if failed else torch.from_numpy(invert(r, overwrite_c=True)[0])
        )
