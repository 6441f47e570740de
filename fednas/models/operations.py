"""The candidate operations of an edge."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.dense_convolution import DenseConvolution
from fednas.models.depthwise import Depthwise
from fednas.models.pooling import AveragePool
from fednas.models.space import is_own
from fednas.options import locate

MakeNorm = Callable[[int], nn.Module]


class Zero(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.stride, :: self.stride] * 0


class Bypass(nn.Module):
    """What happens to the channels that a partial edge keeps away from its candidates."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 2, ceil_mode=True) if self.stride == 2 else x


class Pointwise(nn.Module):
    """ReLU, 1×1 convolution, norm."""

    def __init__(self, in_channels: int, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, channels, 1, bias=False)
        self.norm = norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x.relu()))


class FactorizedReduce(nn.Module):
    """Halves the size with two 1×1 convolutions, on the even and on the odd pixels."""

    def __init__(self, in_channels: int, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        self.even = DenseConvolution(in_channels, channels // 2, 1, stride=2)
        self.odd = DenseConvolution(in_channels, channels - channels // 2, 1, stride=2)
        self.norm = norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        return self.norm(torch.cat([self.even(x), self.odd(odd_pixels(x))], dim=1))


def odd_pixels(x: Tensor) -> Tensor:
    """Moves the odd pixels to the even places, at the same size."""
    return F.pad(x, (-1, 1, -1, 1))


class Separable(nn.Module):
    """ReLU, depthwise convolution, pointwise convolution, norm."""

    def __init__(
        self, channels: int, kernel: int, stride: int, dilation: int, norm: MakeNorm
    ) -> None:
        super().__init__()
        self.depthwise = Depthwise(channels, kernel, stride, dilation)
        self.pointwise = nn.Conv2d(channels, channels, 1, bias=False)
        self.norm = norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.pointwise(self.depthwise(x.relu())))


def make_operation(name: str, channels: int, stride: int, norm: MakeNorm) -> nn.Module:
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
    if is_own(name):
        return locate(name)(channels, stride, norm)
    raise ValueError(f"unknown operation {name!r}")
