"""What a device makes cheap, and what it makes inexact."""

import torch
from torch import Tensor

# Looked up once, because every optimizer step reads these settings.
_CPU_PRODUCTS = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
_GPU_PRODUCTS = torch.backends.cuda.matmul


def reads_are_free(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values.

    On a GPU a read stalls the stream, and no CUDA graph or compiled graph can hold one. Apple's
    GPUs count as free, as the ways round a read need float64, which they lack.
    """
    return (tensor.is_cpu or tensor.is_mps) and not torch.compiler.is_compiling()


def products_are_exact(tensor: Tensor) -> bool:
    """False where float32 matrix products may run as TF32 or bfloat16."""
    if tensor.dtype in (torch.float64, torch.complex128) or tensor.is_mps:
        return True
    if torch.compiler.is_compiling():
        return False
    return (_CPU_PRODUCTS if tensor.is_cpu else _GPU_PRODUCTS).fp32_precision in ("none", "ieee")
