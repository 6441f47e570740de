"""Depthwise convolution in PyTorch operations, with quick derivatives of every order on the CPU.

oneDNN's backward pass is 10 to 30 times slower than its forward pass for dilated and 5×5 windows,
and PyTorch takes a second derivative one channel at a time. Here every derivative is either a
forward convolution or the weight gradient of an undilated 3×3 one.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

QUICK_SIDE = 3


class Depthwise(nn.Conv2d):
    def __init__(self, channels: int, kernel: int, stride: int, dilation: int) -> None:
        padding = dilation * (kernel // 2)
        super().__init__(
            channels, channels, kernel, stride, padding, dilation, groups=channels, bias=False
        )

    def forward(self, input: Tensor) -> Tensor:
        if self.kernel_size[0] in (3, 5) and self.dilation[0] < 3 and _meets_slow_gradients(input):
            return depthwise(input, self.weight, self.stride[0], self.dilation[0])
        return super().forward(input)


def depthwise(x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    """Padded so that only the stride changes the size."""
    if not _meets_slow_gradients(x):
        return _convolve(x, weight, stride, dilation)
    if stride == dilation == 2:  # only the even pixels are ever read
        x, stride, dilation = x[:, :, ::2, ::2], 1, 1
    if torch.is_autocast_enabled("cpu"):  # autocast does not reach a backward pass
        x, weight = (each.to(torch.get_autocast_dtype("cpu")) for each in (x, weight))
    return _Convolution.apply(x, weight, stride, dilation)


def _meets_slow_gradients(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return x.is_cpu and bool(torch.backends.mkldnn.enabled) and torch.is_grad_enabled()


def _convolve(x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    padding = dilation * (weight.shape[-1] // 2)
    return F.conv2d(x, weight, None, stride, padding, dilation, groups=len(weight))


def _input_gradient(g: Tensor, x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    if stride > 1:
        spaced = torch.zeros_like(x)
        spaced[:, :, ::stride, ::stride] = g
        g = spaced
    return _Convolution.apply(g, weight.flip(2, 3), 1, dilation)


def _weight_gradient(x: Tensor, g: Tensor, side: int, stride: int, dilation: int) -> Tensor:
    if dilation == 2:  # a plain convolution on each of the four parities of a pixel
        return _weight_gradient(_parities(x), _parities(g), side, 1, 1)
    shape = x.shape[1], 1, QUICK_SIDE, QUICK_SIDE
    x, g = (each.contiguous(memory_format=torch.channels_last) for each in (x, g))
    if side == QUICK_SIDE:
        return conv2d_weight(x, shape, g, stride, 1, groups=shape[0])
    # A 5×5 window is four 3×3 ones, which share its middle row and column.
    height, width = x.shape[2:]
    padded, gradient = F.pad(x, (2, 2, 2, 2)), x.new_empty(shape[0], 1, side, side)
    for top, left in ((0, 0), (0, 2), (2, 0), (2, 2)):
        shifted = padded[:, :, top : top + height + 2, left : left + width + 2]
        corner = conv2d_weight(shifted, shape, g, stride, groups=shape[0])
        gradient[:, :, top : top + QUICK_SIDE, left : left + QUICK_SIDE] = corner
    return gradient


def _parities(x: Tensor) -> Tensor:
    """Four half-sized images for each image."""
    if x.shape[2] % 2 or x.shape[3] % 2:
        x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
    return torch.cat([x[:, :, top::2, left::2] for top in (0, 1) for left in (0, 1)])


class _Convolution(torch.autograd.Function):
    forward = staticmethod(_convolve)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, *ctx.steps = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _input_gradient(g, x, weight, *ctx.steps) if wants_x else None,
            _WeightGradient.apply(x, g, weight.shape[-1], *ctx.steps) if wants_weight else None,
            *(None, None),
        )


class _WeightGradient(torch.autograd.Function):
    forward = staticmethod(_weight_gradient)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, g, _, *ctx.steps = inputs
        ctx.save_for_backward(x, g)

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor | None, ...]:
        (x, g), (wants_x, wants_g, *_) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _input_gradient(g, x, h, *ctx.steps) if wants_x else None,
            _Convolution.apply(x, h, *ctx.steps) if wants_g else None,
            *(None, None, None),
        )
