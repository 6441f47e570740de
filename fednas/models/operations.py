"""The candidate operations on an edge of a DARTS cell, and the layers that they are made of.

Each takes and returns maps of images × channels × height × width. A stride of 2 halves height and
width. `norm` is a function that makes a norm layer for a number of channels.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.dense_convolution import DenseConvolution
from fednas.models.depthwise import Depthwise
from fednas.models.pooling import AveragePool
from fednas.models.space import is_user_operation
from fednas.options import locate

MakeNorm = Callable[[int], nn.Module]


class Zero(nn.Module):
    """The operation `none`, which stands for a missing edge."""

    def __init__(self, stride: int) -> None:
        """Note the edge's stride, 1 or 2."""
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        """Return zeros in the shape of `x`, shrunk by the stride."""
        return x[:, :, :: self.stride, :: self.stride] * 0


class Bypass(nn.Module):
    """The path of the channels that PC-DARTS keeps away from an edge's candidates."""

    def __init__(self, stride: int) -> None:
        """Note the edge's stride, 1 or 2."""
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` unchanged, or max-pooled to half its size if the stride is 2."""
        return F.max_pool2d(x, 2, ceil_mode=True) if self.stride == 2 else x


class Pointwise(nn.Module):
    """A ReLU, a 1×1 convolution from `in_channels` to `channels`, and a norm."""

    def __init__(self, in_channels: int, channels: int, norm: MakeNorm) -> None:
        """Build the convolution, without a bias, and the norm for its `channels` outputs."""
        super().__init__()
        self.conv = nn.Conv2d(in_channels, channels, 1, bias=False)
        self.norm = norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the ReLU, the convolution and the norm to a batch of maps."""
        return self.norm(self.conv(x.relu()))


class FactorizedReduce(nn.Module):
    """A layer that halves the size with two 1×1 convolutions, on even and on odd pixels."""

    def __init__(self, in_channels: int, channels: int, norm: MakeNorm) -> None:
        """Make the two convolutions, each of which gives half of the `channels` outputs."""
        super().__init__()
        self.even = DenseConvolution(in_channels, channels // 2, 1, stride=2)
        self.odd = DenseConvolution(in_channels, channels - channels // 2, 1, stride=2)
        self.norm = norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        """Apply a ReLU and both convolutions, join their channels, and normalise."""
        x = x.relu()
        return self.norm(torch.cat([self.even(x), self.odd(odd_pixels(x))], dim=1))


def odd_pixels(x: Tensor) -> Tensor:
    """Shift the maps one pixel up and left, so that a stride of 2 reads their odd pixels."""
    return F.pad(x, (-1, 1, -1, 1))


class Separable(nn.Module):
    """A ReLU, a depthwise convolution, a 1×1 convolution and a norm."""

    def __init__(
        self, channels: int, kernel: int, stride: int, dilation: int, norm: MakeNorm
    ) -> None:
        """Build the layers.

        Args:
            channels: The number of input and of output channels.
            kernel: The side of the depthwise window.
            stride: The depthwise convolution's stride.
            dilation: The spacing of that window's taps.
            norm: Makes a norm layer for a number of channels.
        """
        super().__init__()
        self.depthwise = Depthwise(channels, kernel, stride, dilation)
        self.pointwise = nn.Conv2d(channels, channels, 1, bias=False)
        self.norm = norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the ReLU, both convolutions and the norm to a batch of maps."""
        return self.norm(self.pointwise(self.depthwise(x.relu())))


def make_operation(name: str, channels: int, stride: int, norm: MakeNorm) -> nn.Module:
    """Build a candidate operation that keeps the number of channels.

    Args:
        name: One of DARTS's names, or a user's `module:function`, which takes the other arguments.
    """
    match name:
        case "none":
            return Zero(stride)
        case "max_pool_3x3":
            return nn.MaxPool2d(3, stride, padding=1)
        case "avg_pool_3x3":
            return AveragePool(3, stride, padding=1, count_include_pad=False)
        case "skip_connect":
            return nn.Identity() if stride == 1 else FactorizedReduce(channels, channels, norm)
        case "sep_conv_3x3" | "sep_conv_5x5":
            kernel = int(name[-1])
            first = Separable(channels, kernel, stride, 1, norm)
            return nn.Sequential(first, Separable(channels, kernel, 1, 1, norm))
        case "dil_conv_3x3" | "dil_conv_5x5":
            return Separable(channels, int(name[-1]), stride, 2, norm)
    if is_user_operation(name):
        return locate(name)(channels, stride, norm)
    raise ValueError(f"unknown operation {name!r}")
