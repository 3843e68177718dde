"""The precision that geometry, losses and scores run in, whatever the model around them uses."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from quotorch._torch.devices import products_are_exact

Method = TypeVar("Method", bound=Callable[..., Any])
_NO_CONTEXT = contextlib.nullcontext()


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in: at least float32.

    Factorizations need its digits, and have no 16-bit kernels.
    """
    return torch.promote_types(dtype, torch.float32)


def widest(x: Tensor) -> Tensor:
    """`x` in float64 or complex128, where its device has those types."""
    return in_precision(x, torch.float32 if x.device.type == "mps" else torch.float64)


def off_mps(value: Any) -> Any:
    """A tensor of an Apple GPU on the CPU, and anything else as it is."""
    return value.cpu() if isinstance(value, Tensor) and value.is_mps else value


def in_precision(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` with as many digits as `dtype` has. A real tensor stays real, and a complex one complex."""
    wide = dtype in (torch.float64, torch.complex128)
    if x.is_complex():
        return x.to(torch.complex128 if wide else torch.complex64)
    return x.to((torch.float64 if wide else torch.float32) if dtype.is_complex else dtype)


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return _NO_CONTEXT


def in_working_precision(method: Method, *, has_products: bool = True) -> Method:
    """Decorate a manifold's method to run in at least float32, without autocast or TF32.

    The method's first argument is a point x, and its result is converted to x's precision. On Apple's GPUs,
    which lack float64 and most factorizations, it runs on the CPU.
    """

    @functools.wraps(method)
    def wrapper(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.dtype is torch.float64 and not kwargs and len(args) == 1 and args[0].dtype is x.dtype:
            return method(self, x, *args)  # converting nothing would take as long as a small formula
        if x.is_mps and has_products:
            keywords = {name: off_mps(value) for name, value in kwargs.items()}
            return wrapper(self, x.cpu(), *map(off_mps, args), **keywords).to(x.device)
        dtype = torch.promote_types(
            x.dtype, torch.float64 if has_products and not products_are_exact(x) else torch.float32
        )

        def widen(value: Any) -> Any:
            return value.to(dtype) if isinstance(value, Tensor) else value

        with no_autocast(x.device):
            result = method(self, widen(x), *map(widen, args), **{k: widen(v) for k, v in kwargs.items()})
        return in_precision(result, x.dtype) if x.is_floating_point() or x.is_complex() else result

    return cast(Method, wrapper)


def entrywise_in_working_precision(method: Method) -> Method:
    """The same for a method without matrix products, which needs no float64 and runs on any device."""
    return in_working_precision(method, has_products=False)
