"""Two questions about a tensor's device: is reading a value cheap, and are matrix products exact?"""

import torch
from torch import Tensor

# Looked up once, because every optimizer step reads these settings.
_CPU_PRODUCTS = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
_GPU_PRODUCTS = torch.backends.cuda.matmul


def reads_are_free(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values.

    On a GPU, reading a value waits for all queued work, and neither a CUDA graph nor a compiled graph can
    contain a read. Apple's GPUs count as free all the same, because the code that avoids reads needs float64,
    which they lack.
    """
    return (tensor.is_cpu or tensor.is_mps) and not torch.compiler.is_compiling()


def products_are_exact(tensor: Tensor) -> bool:
    """False where float32 matrix products may run as TF32 or bfloat16."""
    if tensor.dtype in (torch.float64, torch.complex128) or tensor.is_mps:
        return True
    if torch.compiler.is_compiling():
        return False
    return (_CPU_PRODUCTS if tensor.is_cpu else _GPU_PRODUCTS).fp32_precision in ("none", "ieee")
