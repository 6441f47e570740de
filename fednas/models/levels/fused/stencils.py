"""Tables that turn every sliding window, of any size, stride and dilation, into one simple loop.

A kernel copies one channel into a *plane*: a row of pixels that has a margin around the image. A
window is then a centre in that plane plus a list of offsets, its taps, and needs no check for the
borders. A block is `PIXELS` consecutive pixels, each of `LANES` images.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fednas.models.levels.fused.memory import aligned_zeros
from fednas.models.levels.fused.simd import BLOCK, LANES, PIXELS

Size = tuple[int, int]


class Stencil(NamedTuple):
    """The tables with which a kernel slides a window over source pixels, block by block."""

    plane: np.ndarray  # places × LANES, for each thread in turn; zero wherever no source pixel goes
    sources: np.ndarray  # blocks × PIXELS: where each pixel that is read goes in the plane
    centres: np.ndarray  # blocks × PIXELS: where the window of each pixel that is written lies
    starts: np.ndarray  # block b uses the entries from starts[b] to starts[b + 1] of the next two
    taps: np.ndarray  # a position in the flattened window
    offsets: np.ndarray  # its distance from the centre
    reads: np.ndarray  # blocks × 2: the range of source blocks that a block needs; both ends rise
    in_a_row: bool  # whether every block's centres are neighbours in the plane
    halo: int  # n blocks in a row need at most n + halo source blocks


class Window(NamedTuple):
    """A sliding window on maps of one size, with the tables for both passes."""

    size: Size  # of the output
    forward: Stencil
    backward: Stencil  # from the output's gradient to the input's
    shares: np.ndarray  # blocks × BLOCK: one over the number of real pixels in each window


def blocks_in(size: Size) -> int:
    """Count the blocks that hold a map of `size`, (height, width), rounding up."""
    return -(-size[0] * size[1] // PIXELS)


@lru_cache(maxsize=256)
def window(size: Size, reach: range, stride: int, dtype: np.dtype, threads: int = 1) -> Window:
    """Build the tables for a square sliding window.

    Output pixel (i, j) reads the input at (stride·i + a, stride·j + b), for all a and b in `reach`.

    Args:
        size: The input's height and width.
        dtype: The feature maps' type.
        threads: The number of threads, each of which needs a plane.
    """
    margin = max(map(abs, reach))
    pitch = size[1] + margin  # neighbouring rows share a margin
    span = margin * pitch + margin  # the largest offset
    inputs = span + pitch * np.arange(size[0])[:, None] + np.arange(size[1])
    outputs = inputs[::stride, ::stride]
    offsets = (pitch * np.array(reach)[:, None] + np.array(reach)).ravel()
    # The pixels that fill up a last block read only margin, and go where no window reads.
    blank = inputs.max() + span + 1
    unread = blank + span + 1

    def in_blocks(pixels: np.ndarray, filler: int) -> np.ndarray:
        """Arrange positions in the plane as blocks × PIXELS, padding the last with `filler`."""
        filled = np.pad(pixels.ravel(), (0, -pixels.size % PIXELS), constant_values=filler)
        return filled.reshape(-1, PIXELS).astype(np.intp)

    def hits(sources: np.ndarray, targets: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Tell, for each target's block, pixel and offset, whether it reads one of `sources`."""
        return np.isin(in_blocks(targets, blank)[..., None] + offsets, sources)

    def stencil(sources: np.ndarray, targets: np.ndarray, offsets: np.ndarray) -> Stencil:
        """Build the tables by which the `targets` read the `sources`, at those `offsets`.

        Sources and targets are positions in the plane.
        """
        # A block skips the taps at which all its pixels would read zeros.
        blocks, taps = np.nonzero(hits(sources, targets, offsets).any(1))
        centres = in_blocks(targets, blank)
        starts = np.searchsorted(blocks, np.arange(len(centres) + 1)).astype(np.uint32)
        plane = aligned_zeros((threads * (unread + unread % 2 + 2), LANES), dtype)
        ends = [centres[:, 0] + offsets.min(), centres.max(1) + offsets.max() + 1]
        reads = np.searchsorted(sources.ravel(), np.stack(ends, axis=1))
        reads = (reads + np.array([0, PIXELS - 1])) // PIXELS
        reads[-1, 1] = -(-sources.size // PIXELS)  # the last band takes whatever is left
        in_a_row = bool((np.diff(centres) == 1).all())
        tables = in_blocks(sources, unread), centres, starts, taps.copy(), offsets[taps], reads
        low, high = (reads - np.arange(len(reads))[:, None]).T
        halo = max(0, int((high - np.minimum.accumulate(low)).max()) - 1)
        return Stencil(plane, *tables, in_a_row, halo)

    counts = hits(inputs, outputs, offsets).sum(-1)
    shares = ((counts > 0) / counts.clip(1)).astype(dtype).repeat(LANES).reshape(-1, BLOCK)
    forward, backward = stencil(inputs, outputs, offsets), stencil(outputs, inputs, -offsets)
    return Window((outputs.shape[0], outputs.shape[1]), forward, backward, shares)
