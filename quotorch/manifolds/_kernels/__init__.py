"""Faster ways to take the steps that the manifolds' formulas define, and the one function that chooses."""

from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.steps import State, Step, register_kernels
from quotorch._torch.devices import has_fast_bfloat16, may_check_results, reads_are_free
from quotorch._torch.products import LONGEST_SUM
from quotorch.manifolds._grassmann import Grassmann
from quotorch.manifolds._kernels.branch_free import BranchFreeQR
from quotorch.manifolds._kernels.cholesky_qr import BLOCK, BlockedQR, CholeskyQR
from quotorch.manifolds._kernels.damping import CholeskyDamping
from quotorch.manifolds._kernels.lapack import LapackDamping, LapackQR
from quotorch.manifolds._kernels.mixed import MixedPrecision
from quotorch.manifolds._kernels.sylvester import DoublingProjection
from quotorch.manifolds._kernels.unit_vectors import UnitVectors
from quotorch.manifolds._oblique import Oblique
from quotorch.manifolds._quotient import Quotient
from quotorch.manifolds._rotations import SpecialOrthogonal
from quotorch.manifolds._stiefel import Stiefel

_MOST_FOR_LAPACK = 48  # columns
# n·p², below which the extra calls of these two kernels cost more than they save
LEAST_FOR_BLOCKS, LEAST_FOR_MIXING = 2**24, 2**22


def choose_kernel(manifold: Any, x: Tensor, projects: bool, state: State | None) -> Step | None:
    """None where the formulas do as well."""
    may_check, (n, p), is_matrix = may_check_results(x), x.shape[-2:], x.dim() == 2
    is_small = may_check and is_matrix and p <= _MOST_FOR_LAPACK and n <= LONGEST_SUM
    is_small = is_small and type(x) is Tensor and not x.is_complex()
    if isinstance(manifold, Oblique):
        return UnitVectors(manifold, x) if reads_are_free(x) and not x.is_complex() else None
    if isinstance(manifold, Quotient):
        if projects:  # Apple's GPUs lack float64, and there the formula runs on the CPU
            return None if may_check or x.is_mps else DoublingProjection(manifold, x, projects)
        if manifold.metric != "preconditioned":
            return None
        return (LapackDamping if is_small else CholeskyDamping)(manifold, x)
    if not may_check:
        return BranchFreeQR(manifold, x)
    work = x.numel() * p
    is_large = is_matrix and p >= BLOCK and work >= LEAST_FOR_BLOCKS
    exact = (LapackQR if is_small else BlockedQR if is_large else CholeskyQR)(manifold, x)
    mixes = manifold.precision == "mixed" and x.dtype == torch.float32 and work >= LEAST_FOR_MIXING
    return MixedPrecision(exact, state) if mixes and state is not None and has_fast_bfloat16() else exact


register_kernels(choose_kernel, Stiefel(), Grassmann(), SpecialOrthogonal(), Quotient(), Oblique())
