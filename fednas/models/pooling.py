"""Average pools that avoid bugs in PyTorch's GPU kernels. On a CPU they are the stock ones."""

import torch
from torch import Tensor, nn


def layout_for(x: Tensor) -> torch.memory_format:
    """Choose the memory format for maps on `x`'s device: `channels_last`, except on MPS.

    There, pooling's backward pass in `channels_last` may abort (PyTorch #175190, #189233).
    """
    return torch.contiguous_format if x.is_mps else torch.channels_last


class AveragePool(nn.AvgPool2d):
    """An AvgPool2d that on a GPU never pools in `channels_last`.

    Before torch 2.14, CUDA's padded pool has wrong gradients in that layout (PyTorch #188345).
    """

    def forward(self, input: Tensor) -> Tensor:
        """Pool a batch of maps. A GPU pools a contiguous copy, and converts the result back."""
        if input.is_cpu:
            return super().forward(input)
        # Not `contiguous`, after which a map of one channel still passes for `channels_last`.
        pooled = super().forward(input.clone(memory_format=torch.contiguous_format))
        return pooled.contiguous(memory_format=layout_for(input))


class AdaptiveAveragePool(nn.AdaptiveAvgPool2d):
    """An AdaptiveAvgPool2d that on a GPU pools by matrix products.

    MPS has no kernel for an input size that is no multiple of the output's (PyTorch #96056).
    """

    output_size: tuple[int, int]

    def forward(self, input: Tensor) -> Tensor:
        """Average a batch of maps down to `output_size`."""
        return super().forward(input) if input.is_cpu else window_means(input, self.output_size)


def window_means(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Average-pool a batch of maps to `size`, (height, width), by a matrix product on each side."""

    def averaging_matrix(length: int, windows: int) -> Tensor:
        """Return the windows × length matrix that averages each window of a row of pixels."""
        pixel = torch.arange(length, device=x.device)
        window = torch.arange(windows, device=x.device)[:, None]
        # On a common scale, a pixel is `windows` long and a window is `length` long.
        starts_before_end = pixel * windows < (window + 1) * length
        ends_after_start = (pixel + 1) * windows > window * length
        overlaps = (starts_before_end & ends_after_start).to(x.dtype)
        return overlaps / overlaps.sum(1, keepdim=True)

    return averaging_matrix(x.shape[2], size[0]) @ x @ averaging_matrix(x.shape[3], size[1]).T
