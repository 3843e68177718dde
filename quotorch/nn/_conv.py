"""Convolutions whose filters lie on a manifold. The filters of each group are the rows of one matrix."""

from typing import Any

from torch import Tensor

from quotorch._torch.internals import Conv2dWithGivenWeight
from quotorch.manifolds import Quotient, Stiefel
from quotorch.nn._layer import ManifoldLayer


class _ManifoldConv2d(ManifoldLayer, Conv2dWithGivenWeight):
    def forward(self, input: Tensor) -> Tensor:
        return self._convolve(input, self._scaled_weight())


class QuotientConv2d(_ManifoldConv2d):
    """A last convolution on the quotient, for a loss that ignores rotations of the output channels.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels. A group may have no more filters than a filter has
            entries.
        kernel_size: The filters' side, or their height and width.
        metric: The Riemannian metric, as in `quotorch.manifolds.Quotient`.
        bias: Must be False. A bias would break the symmetry that the quotient removes.
        **options: Other keywords of `torch.nn.Conv2d`, such as `stride`, `padding` and `groups`.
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
    """A convolution with orthonormal filters, each multiplied by a free scale.

    If there are more filters than a filter has entries, the columns of their matrix are orthonormal instead.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The filters' side, or their height and width.
        scale: Give each filter a trainable factor, in the parameter `scale`.
        bias: Add a trainable bias.
        retraction: The retraction, as in `quotorch.manifolds.Stiefel`.
        **options: Other keywords of `torch.nn.Conv2d`, such as `stride`, `padding` and `groups`.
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
