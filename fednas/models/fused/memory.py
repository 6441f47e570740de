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
    """An array of arbitrary contents, which goes back to its pool when the loan is dropped."""

    __slots__ = ("_spare", "array")

    def __init__(self, spare: list[np.ndarray], array: np.ndarray) -> None:
        self._spare, self.array = spare, array

    def __del__(self) -> None:
        self._spare.append(self.array)


class Pool:
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._spare: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def lend(self, shape: Shape) -> Loan:
        spare = self._spare[math.prod(shape)]
        try:
            return Loan(spare, spare.pop().reshape(shape))  # the latest is likeliest to be cached
        except IndexError:
            return Loan(spare, aligned_zeros(shape, self.dtype))


@lru_cache(maxsize=1)
def pool_for(input_shape: Shape, dtype: np.dtype) -> Pool:
    """Only the latest pool is kept, so that batches of many sizes do not pile up memory."""
    return Pool(dtype)
