"""Ungrouped convolutions, each in the layout and by the method that is quickest on a CPU."""

from functools import cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.nn import functional as F

# Measured with oneDNN, which copies and reorders a layer's weights in every call.
MOST_CHANNELS_LAST = 64
MANY_WEIGHTS, FEW_PIXELS = 2**20, 64


class DenseConvolution(nn.Conv2d):
    """Without a bias, and padded so that only the stride changes the size."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, kernel // 2, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return super().forward(input)
        side, stride = self.kernel_size[0], self.stride[0]
        if side == 1 and stride > 1:
            return strided_pointwise(input, self.weight, stride)
        height, width = input.shape[2:]
        if self.weight.numel() < MANY_WEIGHTS or height * width > FEW_PIXELS * stride**2:
            narrow = self.in_channels <= MOST_CHANNELS_LAST
            layout = torch.channels_last if narrow else torch.contiguous_format
            return super().forward(input.contiguous(memory_format=layout))
        # One matrix product, which takes the weights as they lie.
        windows = torch.from_numpy(_windows(height, width, side, stride))
        pixels = F.pad(input, (side // 2,) * 4).permute(0, 2, 3, 1).flatten(1, 2)
        rows = pixels.index_select(1, windows.flatten()).unflatten(1, windows.shape).mT
        return F.linear(rows.flatten(3), self.weight.flatten(1)).permute(0, 3, 1, 2)


def strided_pointwise(x: Tensor, weight: Tensor, stride: int, groups: int = 1) -> Tensor:
    """With AVX-512, oneDNN's backward pass of this can crash on few channels in `channels_last`."""
    if x.is_cpu:
        x, stride = x[:, :, ::stride, ::stride], 1
    return F.conv2d(x, weight, stride=stride, groups=groups)


@cache
def _windows(height: int, width: int, side: int, stride: int) -> np.ndarray:
    """For each output pixel, the places in the padded map that it reads."""
    padded = height + side - 1, width + side - 1
    places = np.arange(np.prod(padded)).reshape(padded)
    windows = sliding_window_view(places, (side, side))[::stride, ::stride]
    return windows.reshape(*windows.shape[:2], -1).copy()


def with_quick_convolutions(network: nn.Module) -> nn.Module:
    """For torchvision's ResNets, whose convolutions all have this form. The weights stay."""
    for module in network.modules():
        if type(module) is nn.Conv2d:
            module.__class__ = DenseConvolution
    return network
