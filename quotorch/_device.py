"""What a device makes cheap, and what it makes inexact."""

import torch
from torch import Tensor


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
    # What torch.backends.*.matmul.fp32_precision returns, without its microseconds of Python.
    return torch._C._get_fp32_precision_getter("mkldnn" if tensor.is_cpu else "cuda", "matmul") in (
        "none",
        "ieee",
    )
