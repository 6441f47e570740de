"""Average pools that keep clear of PyTorch's faulty kernels. On a CPU they are the stock ones."""

import torch
from torch import Tensor, nn


def layout_for(x: Tensor) -> torch.memory_format:
    """On MPS, pooling's backward pass in `channels_last` may abort (PyTorch #175190, #189233)."""
    return torch.contiguous_format if x.is_mps else torch.channels_last


class AveragePool(nn.AvgPool2d):
    """Before torch 2.14, CUDA's padded pool in `channels_last` has wrong gradients (#188345)."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu:
            return super().forward(input)
        # Not `contiguous`, after which a map of one channel still passes for `channels_last`.
        pooled = super().forward(input.clone(memory_format=torch.contiguous_format))
        return pooled.contiguous(memory_format=layout_for(input))


class AdaptiveAveragePool(nn.AdaptiveAvgPool2d):
    """MPS has no kernel for sizes that do not divide (PyTorch #96056)."""

    output_size: tuple[int, int]

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if input.is_cpu else window_means(input, self.output_size)


def window_means(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Adaptive average pooling, as a matrix product on each side."""

    def shares(length: int, windows: int) -> Tensor:
        pixel = torch.arange(length, device=x.device)
        window = torch.arange(windows, device=x.device)[:, None]
        # On a common scale, a pixel is `windows` long and a window is `length` long.
        starts_before_end = pixel * windows < (window + 1) * length
        overlaps = (starts_before_end & ((pixel + 1) * windows > window * length)).to(x.dtype)
        return overlaps / overlaps.sum(1, keepdim=True)

    return shares(x.shape[2], size[0]) @ x @ shares(x.shape[3], size[1]).T
