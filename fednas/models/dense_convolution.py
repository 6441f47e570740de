"""Ungrouped convolutions that take the memory layout and the method that is quickest on a CPU."""

from functools import cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.nn import functional as F

# Measured with oneDNN, which copies and reorders a layer's weights in every call.
MAX_CHANNELS_LAST = 64  # up to this many input channels, `channels_last` is quicker
# With this many weights and no more output pixels than this, one matrix product is quicker.
MANY_WEIGHTS = 2**20
FEW_PIXELS = 64


class DenseConvolution(nn.Conv2d):
    """A Conv2d without a bias, padded so that only its stride changes the size of the maps."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        """Make a convolution from `inputs` to `outputs` channels, with a window `kernel` wide."""
        super().__init__(inputs, outputs, kernel, stride, kernel // 2, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        """Convolve a batch of maps. On a CPU, their shape and the weights' decide the method."""
        if not input.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return super().forward(input)
        side = self.kernel_size[0]
        stride = self.stride[0]
        if side == 1 and stride > 1:
            return strided_pointwise(input, self.weight, stride)
        height, width = input.shape[2:]
        if self.weight.numel() < MANY_WEIGHTS or height * width > FEW_PIXELS * stride**2:
            narrow = self.in_channels <= MAX_CHANNELS_LAST
            layout = torch.channels_last if narrow else torch.contiguous_format
            return super().forward(input.contiguous(memory_format=layout))
        # One matrix product, which uses the weights without reordering them.
        windows = torch.from_numpy(_window_indices(height, width, side, stride))
        pixels = F.pad(input, (side // 2,) * 4).permute(0, 2, 3, 1).flatten(1, 2)
        rows = pixels.index_select(1, windows.flatten()).unflatten(1, windows.shape).mT
        return F.linear(rows.flatten(3), self.weight.flatten(1)).permute(0, 3, 1, 2)


def strided_pointwise(x: Tensor, weight: Tensor, stride: int, groups: int = 1) -> Tensor:
    """Apply a strided 1×1 convolution with `weight` to the batch of maps `x`.

    A CPU slices the maps and convolves with stride 1. With AVX-512, oneDNN's backward pass of the
    strided form can crash on few channels in `channels_last`.
    """
    if x.is_cpu:
        x = x[:, :, ::stride, ::stride]
        stride = 1
    return F.conv2d(x, weight, stride=stride, groups=groups)


@cache
def _window_indices(height: int, width: int, side: int, stride: int) -> np.ndarray:
    """List the flat indices in the padded input that each output pixel of a convolution reads.

    Args:
        height, width: The size of the input before padding.
        side: The side of the square window.

    Returns:
        Output height × output width × side².
    """
    padded = height + side - 1, width + side - 1
    indices = np.arange(np.prod(padded)).reshape(padded)
    windows = sliding_window_view(indices, (side, side))[::stride, ::stride]
    return windows.reshape(*windows.shape[:2], -1).copy()


def with_quick_convolutions(network: nn.Module) -> nn.Module:
    """Turn each Conv2d in `network` into a `DenseConvolution` in place, keeping its weights.

    They must all have that form already, as those of torchvision's ResNets do.
    """
    for module in network.modules():
        if type(module) is nn.Conv2d:
            module.__class__ = DenseConvolution
    return network
