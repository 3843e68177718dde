"""Direct LAPACK calls for small matrices on the CPU, where torch's overhead exceeds the arithmetic."""

import functools

import numpy as np
from scipy.linalg import get_lapack_funcs
from torch import Tensor

from quotorch._torch_internals import function_transform_is_active
from quotorch.manifolds._linalg import is_differentiated

_SMALL = 48
_LAPACK = {
    np.dtype(kind).itemsize: get_lapack_funcs(("potrf", "trtri", "lange"), dtype=kind) for kind in "fd"
}


def is_small_host_matrix(a: Tensor) -> bool:
    if a.dim() != 2 or a.shape[0] > _SMALL or type(a) is not Tensor or not a.is_cpu or a.is_complex():
        return False
    return not (is_differentiated(a) or function_transform_is_active())


def inverse_cholesky_factor(gram: np.ndarray) -> np.ndarray | None:
    """The R⁻¹ of gram = RᵀR, or None if there is none."""
    factorize, invert, _ = _LAPACK[gram.itemsize]
    r, failed = factorize(gram)
    return None if failed else invert(r, overwrite_c=True)[0]


def norm(kind: str, a: np.ndarray) -> float:
    """A matrix norm: `"1"` is the largest column sum, `"M"` the largest entry and `"F"` Frobenius's."""
    return _LAPACK[a.itemsize][2](kind, a)


@functools.cache
def identity(size: int, dtype: np.dtype) -> np.ndarray:
    return np.eye(size, dtype=dtype)
