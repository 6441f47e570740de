"""Depthwise convolution in PyTorch operations, with quick derivatives of every order on the CPU.

oneDNN's backward pass is 10 to 30 times slower than its forward pass for dilated and 5×5 windows,
and PyTorch takes a second derivative one channel at a time. Here every derivative is either a
forward convolution or the weight gradient of an undilated 3×3 one.

`x` is a convolution's input, images × channels × height × width, and `g` is the gradient of its
output. `weight` is channels × 1 × side × side.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

QUICK_SIDE = 3  # the window whose weight gradient oneDNN computes quickly


class Depthwise(nn.Conv2d):
    """A depthwise Conv2d without a bias, padded so that only its stride changes the size."""

    def __init__(self, channels: int, kernel: int, stride: int, dilation: int) -> None:
        """Give each of the `channels` a square window of side `kernel`."""
        padding = dilation * (kernel // 2)
        super().__init__(
            channels, channels, kernel, stride, padding, dilation, groups=channels, bias=False
        )

    def forward(self, input: Tensor) -> Tensor:
        """Convolve a batch of maps, with the quick derivatives wherever they help."""
        is_supported = self.kernel_size[0] in (3, 5) and self.dilation[0] < 3
        if is_supported and _would_use_onednn_backward(input):
            return depthwise(input, self.weight, self.stride[0], self.dilation[0])
        return super().forward(input)


def depthwise(x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    """Convolve each channel of `x` with its window, padded so that only stride changes the size."""
    if not _would_use_onednn_backward(x):
        return _convolve(x, weight, stride, dilation)
    if stride == dilation == 2:  # only the even pixels are ever read
        x = x[:, :, ::2, ::2]
        stride = dilation = 1
    if torch.is_autocast_enabled("cpu"):  # autocast does not reach a backward pass
        dtype = torch.get_autocast_dtype("cpu")
        x = x.to(dtype)
        weight = weight.to(dtype)
    return _Convolution.apply(x, weight, stride, dilation)


def _would_use_onednn_backward(x: Tensor) -> bool:
    """Tell whether a plain convolution of `x` would later run oneDNN's slow backward pass."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return x.is_cpu and bool(torch.backends.mkldnn.enabled) and torch.is_grad_enabled()


def _convolve(x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    """Apply PyTorch's stock depthwise convolution, padded by half of the dilated window."""
    padding = dilation * (weight.shape[-1] // 2)
    return F.conv2d(x, weight, None, stride, padding, dilation, groups=len(weight))


def _input_gradient(g: Tensor, x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    """Return the gradient of `x`, by convolving `g` with the flipped weights."""
    if stride > 1:
        spaced = torch.zeros_like(x)
        spaced[:, :, ::stride, ::stride] = g
        g = spaced
    return _Convolution.apply(g, weight.flip(2, 3), 1, dilation)


def _weight_gradient(x: Tensor, g: Tensor, side: int, stride: int, dilation: int) -> Tensor:
    """Return the gradient of the weights, for a window of `side` 3 or 5, from 3×3 gradients."""
    if dilation == 2:  # a plain convolution on each of the four parities of a pixel
        return _weight_gradient(_split_by_parity(x), _split_by_parity(g), side, 1, 1)
    shape = x.shape[1], 1, QUICK_SIDE, QUICK_SIDE
    x = x.contiguous(memory_format=torch.channels_last)
    g = g.contiguous(memory_format=torch.channels_last)
    if side == QUICK_SIDE:
        return conv2d_weight(x, shape, g, stride, 1, groups=shape[0])
    # A 5×5 window is four 3×3 ones, which share its middle row and column.
    height, width = x.shape[2:]
    padded = F.pad(x, (2, 2, 2, 2))
    gradient = x.new_empty(shape[0], 1, side, side)
    for top, left in ((0, 0), (0, 2), (2, 0), (2, 2)):
        shifted = padded[:, :, top : top + height + 2, left : left + width + 2]
        corner = conv2d_weight(shifted, shape, g, stride, groups=shape[0])
        gradient[:, :, top : top + QUICK_SIDE, left : left + QUICK_SIDE] = corner
    return gradient


def _split_by_parity(x: Tensor) -> Tensor:
    """Split each image into four half-sized ones, by even and odd rows and columns."""
    if x.shape[2] % 2 or x.shape[3] % 2:
        x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
    return torch.cat([x[:, :, top::2, left::2] for top in (0, 1) for left in (0, 1)])


class _Convolution(torch.autograd.Function):
    """The depthwise convolution as an autograd function, whose backward is differentiable."""

    forward = staticmethod(_convolve)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Save the convolution's `inputs` in `ctx` for the backward pass."""
        x, weight, ctx.stride, ctx.dilation = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input and of the weights, where they are needed."""
        x, weight = ctx.saved_tensors
        d_x = d_weight = None
        if ctx.needs_input_grad[0]:
            d_x = _input_gradient(g, x, weight, ctx.stride, ctx.dilation)
        if ctx.needs_input_grad[1]:
            d_weight = _WeightGradient.apply(x, g, weight.shape[-1], ctx.stride, ctx.dilation)
        return d_x, d_weight, None, None


class _WeightGradient(torch.autograd.Function):
    """The weights' gradient as an autograd function of `x` and `g`, for second derivatives."""

    forward = staticmethod(_weight_gradient)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Save the function's `inputs` in `ctx` for the backward pass."""
        x, g, _, ctx.stride, ctx.dilation = inputs
        ctx.save_for_backward(x, g)

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `x` and `g`, given `h`, the gradient of the weights' gradient."""
        x, g = ctx.saved_tensors
        d_x = d_g = None
        if ctx.needs_input_grad[0]:
            d_x = _input_gradient(g, x, h, ctx.stride, ctx.dilation)
        if ctx.needs_input_grad[1]:
            d_g = _Convolution.apply(x, h, ctx.stride, ctx.dilation)
        return d_x, d_g, None, None, None
