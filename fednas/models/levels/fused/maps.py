"""A batch of feature maps in the fused kernels' layout: channels × tiles × blocks × BLOCK.

A tile is `LANES` images. A block is `PIXELS` pixels of a tile, which makes `BLOCK` numbers. A
`Size` is a height and a width.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fednas.models.levels.fused.memory import Pool, constant
from fednas.models.levels.fused.simd import BLOCK, LANES, PIXELS
from fednas.models.levels.fused.stencils import Size


def pack(x: Tensor) -> Tensor:
    """Convert images × channels × height × width to the kernels' layout, padded with zeros."""
    images, channels, height, width = x.shape
    x = x.flatten(2)
    if images % LANES or height * width % PIXELS:
        x = F.pad(x, (0, -height * width % PIXELS, 0, 0, 0, -images % LANES))
    tiles = x.unflatten(0, (-1, LANES)).permute(2, 0, 3, 1)
    return tiles.contiguous().view(channels, len(x) // LANES, -1, BLOCK)


def unpack(packed: Tensor, images: int, size: Size) -> Tensor:
    """Copy maps from the kernels' layout to images × channels × height × width, unpadded."""
    tiles = packed.view(*packed.shape[:2], -1, LANES).permute(1, 3, 0, 2)
    x = tiles.clone(memory_format=torch.contiguous_format).flatten(0, 1)
    return x[:images, :, : size[0] * size[1]].unflatten(2, size)


class Maps:
    """Feature maps with their gradient. They stand for scale·values + shift.

    The scale and shift are a norm that the next kernel applies. `gradient` is with respect to the
    result, and not to `values`.
    """

    sums: np.ndarray | None = None  # channels × (Σvalues, Σvalues²) × tiles × LANES
    # A convolution takes its output's gradient from behind the norm, which saves storing it.
    convolved = False
    behind_norm: "tuple[Maps, np.ndarray] | None" = None  # with the terms of `norms.propagate`
    _affine: tuple[np.ndarray, np.ndarray] | None = None
    _gradient: np.ndarray | None = None
    _gradient_owner: object = None
    _whole: "tuple[Maps, slice] | None" = None

    def __init__(self, values: np.ndarray, size: Size, tracked: bool, owner: object = None) -> None:
        """Wrap an array without copying it.

        Args:
            values: The maps in the kernels' layout.
            size: Their height and width.
            tracked: Whether they need a gradient.
            owner: An object to keep alive as long as `values` is in use.
        """
        self.values = values
        self.size = size
        self.tracked = tracked  # whether anything that it was made from wants a gradient
        self._owner = owner  # keeps the memory from going back to its pool

    @property
    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the shift, each channels × tiles × LANES. By default they are 1 and 0."""
        if self._affine is None:
            shape, dtype = (*self.values.shape[:2], LANES), self.values.dtype
            self._affine = constant(1, shape, dtype), constant(0, shape, dtype)
        return self._affine

    def scaled(self, scale: np.ndarray, shift: np.ndarray, tracked: bool) -> "Maps":
        """Return these values under a scale and shift. `tracked` asks for their gradient."""
        scaled = Maps(self.values, self.size, tracked, self)
        scaled._affine = scale, shift
        return scaled

    def part(self, channels: slice) -> "Maps":
        """Return some of the channels, which share their values and gradient with these maps."""
        part = Maps(self.values[channels], self.size, self.tracked, self)
        part._whole = self, channels
        return part

    def track(self) -> None:
        """Mark these maps, and any whole that they are a part of, as needing a gradient."""
        self.tracked = True
        if self._whole is not None:
            self._whole[0].track()

    @property
    def gradient(self) -> np.ndarray | None:
        """The gradient so far, in the shape of `values`, or None if nothing has contributed."""
        if self._whole is None:
            return self._gradient
        whole, channels = self._whole
        gradient = whole.gradient
        return None if gradient is None else gradient[channels]

    def share_gradient(self, other: "Maps") -> None:
        """Use the gradient of `other` as this one's, as a summand does with its sum's."""
        self._gradient, self._gradient_owner = other.gradient, other

    def sink(self, pool: Pool) -> tuple[np.ndarray, bool]:
        """Return the array for a contribution to the gradient. A new one comes from `pool`.

        Returns:
            The array, and whether to add to it. If not, it is new and must be overwritten.
        """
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
