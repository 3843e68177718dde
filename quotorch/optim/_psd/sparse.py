"""A faster gradient for a cost that multiplies by a fixed sparse matrix.

torch transposes the matrix in every backward pass, which takes ten times as long as the product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = (Tensor.matmul, Tensor.mm, torch.matmul, torch.mm)
_MOST_KEPT = 16  # a cost may build a new matrix in every call


class KeptTransposes(TorchFunctionMode):
    """While this is entered, a CSR matrix that multiplies a dense one is transposed only the first time."""

    def __init__(self) -> None:
        super().__init__()
        self.transposes: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _PRODUCTS or kwargs or len(args) != 2 or not _is_fixed_csr_times_dense(*args):
            return func(*args, **kwargs or {})
        matrix, dense = args
        if matrix not in self.transposes:
            if len(self.transposes) == _MOST_KEPT:
                self.transposes.clear()
            self.transposes[matrix] = matrix.mT.to_sparse_csr()
        return _Product.apply(matrix, self.transposes[matrix], dense)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, transposed: Tensor, dense: Tensor) -> Tensor:
        ctx.transposed = transposed
        return matrix @ dense

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.transposed @ gradient.contiguous()


def _is_fixed_csr_times_dense(left: Tensor, right: Tensor) -> bool:
    is_fixed_csr = left.layout == torch.sparse_csr and not (left.requires_grad or left.is_complex())
    return (
        is_fixed_csr
        and isinstance(right, Tensor)
        and not right.is_sparse_csr
        and left.ndim == right.ndim == 2
    )
