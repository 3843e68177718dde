"""Convolutions whose filters, as the rows of one matrix a group, lie on a manifold."""

from typing import Any

from torch import Tensor

from quotorch._torch_internals import Conv2dWithGivenWeight
from quotorch.manifolds import Quotient, Stiefel
from quotorch.nn._layer import ManifoldLayer


class _ManifoldConv2d(ManifoldLayer, Conv2dWithGivenWeight):
    def forward(self, input: Tensor) -> Tensor:
        return self._convolve(input, self._scaled_weight())


class QuotientConv2d(_ManifoldConv2d):
    """A last convolution, with no bias, whose loss ignores rotations of the output channels.

    Other keywords, such as ``stride``, ``padding`` and ``groups``, are `torch.nn.Conv2d`'s.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        *,
        metric: str = "preconditioned",
        bias: bool = False,
        **options: Any,
    ) -> None:
        if bias:
            raise ValueError("a bias would break the symmetry that the quotient removes: use StiefelConv2d")
        super().__init__(in_channels, out_channels, kernel_size, bias=False, **options)
        self._constrain(Quotient(metric=metric), scale=False)


class StiefelConv2d(_ManifoldConv2d):
    """Orthonormal filters, each with a free ``scale``. With more filters than entries, orthonormal columns.

    Other keywords, such as ``stride``, ``padding`` and ``groups``, are `torch.nn.Conv2d`'s.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        *,
        scale: bool = True,
        bias: bool = False,
        retraction: str = "qr",
        **options: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias=bias, **options)
        self._constrain(Stiefel(retraction=retraction), scale=scale)
