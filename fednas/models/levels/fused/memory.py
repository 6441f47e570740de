"""Arrays that start on a cache line, and that are used again instead of being freed.

The allocator would return a pass's activations to the system, and fetching those pages again
costs a good part of the next pass.
"""

import math
from collections import defaultdict
from functools import lru_cache

import numpy as np

CACHE_LINE = 64
Shape = tuple[int, ...]


def aligned_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


@lru_cache(maxsize=128)
def scratch(purpose: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Working space that means nothing once a kernel returns."""
    return aligned_zeros(shape, dtype)


@lru_cache(maxsize=128)
def constant(value: float, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Shared by all callers, who must not write to it."""
    return np.full(shape, value, dtype)


class Loan:
    """An array of arbitrary contents, whose memory goes back to its pool when this is dropped."""

    __slots__ = ("_memory", "_spare", "array")

    def __init__(self, spare: list[np.ndarray], memory: np.ndarray, shape: Shape) -> None:
        self._spare, self._memory = spare, memory
        self.array = np.ndarray(shape, memory.dtype, memory)

    def __del__(self) -> None:
        self._spare.append(self._memory)


class Pool:
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self._tiles = dtype, 0
        self._spare: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def lend(self, shape: Shape) -> Loan:
        """The shape is that of feature maps. A small batch borrows the memory of a large one."""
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
    """Only the latest pool is kept, so that a sweep over networks does not pile up memory."""
    return Pool(dtype)
