"""Memory for the fused kernels: arrays that start on a cache line, and are reused, not freed.

The allocator would return a pass's activations to the system, and fetching those pages again
costs a good part of the next pass. A tile is eight images, and a block is eight of their pixels.
"""

import math
from collections import defaultdict
from functools import lru_cache

import numpy as np

CACHE_LINE = 64  # bytes
Shape = tuple[int, ...]


def aligned_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Allocate an array of zeros whose first element starts a cache line."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


@lru_cache(maxsize=128)
def scratch(purpose: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return a shared working array, one for each `purpose` and shape, with arbitrary contents."""
    return aligned_zeros(shape, dtype)


@lru_cache(maxsize=128)
def constant(value: float, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return a cached array filled with `value`. Callers share it, and must not write to it."""
    return np.full(shape, value, dtype)


class Loan:
    """An array of arbitrary contents, whose memory goes back to its pool when this is dropped."""

    __slots__ = ("_memory", "_spare", "array")

    def __init__(self, spare: list[np.ndarray], memory: np.ndarray, shape: Shape) -> None:
        """View the start of `memory` in that shape. `spare` is the pool's list to return it to."""
        self._spare = spare
        self._memory = memory
        self.array = np.ndarray(shape, memory.dtype, memory)

    def __del__(self) -> None:
        """Give the memory back to the pool."""
        self._spare.append(self._memory)


class Pool:
    """A store of reusable arrays for feature maps of one dtype."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._tiles = 0  # of the largest batch so far
        # The free arrays, by channels × blocks.
        self._spare: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def lend(self, shape: Shape) -> Loan:
        """Lend an array of `shape`, channels × tiles × blocks × numbers in a block.

        A small batch borrows the memory of a large one.
        """
        channels, tiles, blocks, block = shape
        if tiles > self._tiles:
            self._tiles = tiles
            self._spare.clear()
        spare = self._spare[channels * blocks]
        try:
            memory = spare.pop()  # the latest is the likeliest to be in the cache
        except IndexError:
            memory = aligned_zeros((channels, self._tiles, blocks, block), self.dtype)
        return Loan(spare, memory, shape)


@lru_cache(maxsize=1)
def pool_for(image_shape: Shape, dtype: np.dtype) -> Pool:
    """Return the memory pool for a network whose first maps have that shape for each image.

    Only the latest pool is kept, so that a sweep over networks does not pile up memory.
    """
    return Pool(dtype)
