"""A batch of feature maps in the kernels' layout: channels × tiles × blocks × BLOCK."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fednas.models.levels.fused.memory import Pool, constant
from fednas.models.levels.fused.simd import BLOCK, LANES, PIXELS
from fednas.models.levels.fused.stencils import Size


def pack(x: Tensor) -> Tensor:
    """From images × channels × height × width, with zeros to fill the last tile and block."""
    images, channels, height, width = x.shape
    x = x.flatten(2)
    if images % LANES or height * width % PIXELS:
        x = F.pad(x, (0, -height * width % PIXELS, 0, 0, 0, -images % LANES))
    tiles = x.unflatten(0, (-1, LANES)).permute(2, 0, 3, 1)
    return tiles.contiguous().view(channels, len(x) // LANES, -1, BLOCK)


def unpack(packed: Tensor, images: int, size: Size) -> Tensor:
    """The reverse of `pack`, always as a copy."""
    tiles = packed.view(*packed.shape[:2], -1, LANES).permute(1, 3, 0, 2)
    x = tiles.clone(memory_format=torch.contiguous_format).flatten(0, 1)
    return x[:images, :, : size[0] * size[1]].unflatten(2, size)


class Maps:
    """Stands for scale·values + shift. `gradient` is with respect to that, not to `values`."""

    sums: np.ndarray | None = None  # channels × (Σvalues, Σvalues²) × tiles × LANES
    # A convolution takes its output's gradient from behind the norm, which saves storing it.
    convolved = False
    behind_norm: "tuple[Maps, np.ndarray] | None" = None  # with the terms of `norms.propagate`
    _affine: tuple[np.ndarray, np.ndarray] | None = None
    _gradient: np.ndarray | None = None
    _gradient_owner: object = None
    _whole: "tuple[Maps, slice] | None" = None

    def __init__(self, values: np.ndarray, size: Size, tracked: bool, owner: object = None) -> None:
        self.values, self.size = values, size
        self.tracked = tracked  # whether anything that it was made from wants a gradient
        self._owner = owner  # keeps the memory from going back to its pool

    @property
    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the shift, each channels × tiles × LANES."""
        if self._affine is None:
            shape, dtype = (*self.values.shape[:2], LANES), self.values.dtype
            self._affine = constant(1, shape, dtype), constant(0, shape, dtype)
        return self._affine

    def scaled(self, scale: np.ndarray, shift: np.ndarray, tracked: bool) -> "Maps":
        scaled = Maps(self.values, self.size, tracked, self)
        scaled._affine = scale, shift
        return scaled

    def part(self, channels: slice) -> "Maps":
        """Some of the channels, which share their values and their gradient with the whole."""
        part = Maps(self.values[channels], self.size, self.tracked, self)
        part._whole = self, channels
        return part

    def track(self) -> None:
        """Note that something which wants a gradient has been added."""
        self.tracked = True
        if self._whole is not None:
            self._whole[0].track()

    @property
    def gradient(self) -> np.ndarray | None:
        """None if nothing depends on these maps."""
        if self._whole is None:
            return self._gradient
        whole, channels = self._whole
        gradient = whole.gradient
        return None if gradient is None else gradient[channels]

    def share_gradient(self, other: "Maps") -> None:
        self._gradient, self._gradient_owner = other.gradient, other

    def sink(self, pool: Pool) -> tuple[np.ndarray, bool]:
        """Where a contribution to the gradient goes, and whether to add it or just write it."""
        if self._whole is not None:
            whole, channels = self._whole
            gradient, begun = whole.sink(pool)
            if not begun:
                gradient.fill(0)
            return gradient[channels], True
        if self._gradient is not None:
            return self._gradient, True
        loan = pool.lend(self.values.shape)
        self._gradient, self._gradient_owner = loan.array, loan
        return loan.array, False
