"""Questions about a device: is reading a value cheap, are matrix products exact, and which are fast?"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# Looked up once, because every optimizer step reads these settings.
_CPU_PRODUCTS = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
_CPU_CONVOLUTIONS = torch.backends.mkldnn.conv  # type: ignore[attr-defined]
_GPU_PRODUCTS = torch.backends.cuda.matmul


def reads_are_free(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values.

    On a GPU, reading a value waits for all queued work, and neither a CUDA graph nor a compiled graph can
    contain a read.
    """
    return tensor.is_cpu and not torch.compiler.is_compiling()


def may_check_results(tensor: Tensor) -> bool:
    """Whether a step may compute the quick way first, and then check that this was accurate enough."""
    return reads_are_free(tensor) and products_are_exact(tensor)


@functools.cache
def _cpu_abilities() -> dict[str, Any]:
    """Empty without oneDNN, which is what uses them."""
    return dict(torch.cpu.get_capabilities()) if torch.backends.mkldnn.is_available() else {}


def has_fast_bfloat16() -> bool:
    """Whether the CPU has instructions for bfloat16. Without them, it is far slower than float32."""
    return any(map(_cpu_abilities().get, ("avx512_bf16", "amx_bf16")))


def convolutions_are_faster(tensor: Tensor) -> bool:
    """Whether a 1×1 convolution beats a matrix product, and is as exact.

    That needs an AMD CPU with AVX-512, and several threads: on one, torch turns it back into a product.
    """
    if not reads_are_free(tensor) or torch.get_num_threads() == 1:
        return False
    is_amd = _cpu_abilities().get("cpu_name", "").startswith("AMD") and _cpu_abilities().get("avx512_f")
    exact = _CPU_CONVOLUTIONS.fp32_precision in ("none", "ieee")
    return bool(is_amd and exact and torch.backends.mkldnn.enabled and torch.backends.mkl.is_available())


def products_are_exact(tensor: Tensor) -> bool:
    """False where float32 matrix products may run as TF32 or bfloat16."""
    if tensor.dtype in (torch.float64, torch.complex128) or tensor.is_mps:
        return True
    if torch.compiler.is_compiling():
        return False
    return (_CPU_PRODUCTS if tensor.is_cpu else _GPU_PRODUCTS).fp32_precision in ("none", "ieee")


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """Meanwhile, no float32 product, convolution or recurrent layer runs as TF32 or bfloat16."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as undo:
        for kind in (_CPU_PRODUCTS, _CPU_CONVOLUTIONS, _GPU_PRODUCTS, cudnn.conv, cudnn.rnn):
            if kind.fp32_precision not in ("none", "ieee"):
                undo.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
                kind.fp32_precision = "ieee"
        yield
