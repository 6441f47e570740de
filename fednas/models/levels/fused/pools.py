"""Max and average pooling as Numba kernels, for a CPU.

c is a channel, t a tile of eight images, and b a block of eight of their pixels. A plane is a
padded copy of one channel of a tile, with a row for each pixel.

Among equal pixels, as in a blank image, rounding decides which gets a maximum's gradient. It may
then differ from PyTorch's by a percent, and either is right.
"""

import math

from numpy import ndarray

from fednas.models.levels.fused.compiling import inlined
from fednas.models.levels.fused.simd import (
    LANES,
    add,
    add_dot,
    add_sum,
    gather,
    if_less,
    load,
    multiply,
    places,
    scatter,
    store,
    zeros,
)
from fednas.models.levels.fused.stencils import Stencil
from fednas.models.levels.fused.threads import Threaded, own, share


@inlined
def _fill(plane: ndarray, value: float) -> None:
    """Set every number in the plane to `value`."""
    for place in range(len(plane)):
        for lane in range(LANES):
            plane[place, lane] = value


@Threaded
def forward(
    part: int,
    parts: int,
    x: ndarray,
    stencil: Stencil,
    shares: ndarray,
    maximum: bool,
    planes: ndarray,
    z: ndarray,
    sums: ndarray,
) -> None:
    """Pool the maps `x` into `z`, and add each image's Σz and Σz² to `sums`, by channel.

    Args:
        part, parts: This thread's number, and the number of threads.
        stencil: The tables of the window.
        shares: One over the number of real pixels in each output's window.
        maximum: Whether the pool takes the maximum, and not the mean.
        planes: Scratch space, a plane for each thread.
    """
    channels, tiles, blocks, _ = z.shape
    zero, plane = zeros(x), own(part, parts, planes)
    _fill(plane, -math.inf if maximum else 0.0)
    for unit in share(part, parts, tiles * channels):
        t, c = divmod(unit, channels)
        for b in range(x.shape[2]):
            scatter(plane, places(stencil.sources, b), 0, load(x, (c, t, b)))
        for b in range(blocks):
            centres = places(stencil.centres, b)
            if maximum:
                value = gather(plane, centres, 0)
                for k in range(stencil.starts[b], stencil.starts[b + 1]):
                    pixels = gather(plane, centres, stencil.offsets[k])
                    value = if_less(value, pixels, pixels, value)
                value = if_less(zero, load(shares, (b,)), value, zero)
            else:
                value = zero
                for k in range(stencil.starts[b], stencil.starts[b + 1]):
                    value = add(value, gather(plane, centres, stencil.offsets[k]))
                value = multiply(value, load(shares, (b,)))
            store(z, (c, t, b), value)
            add_sum(sums, (c, 0, t), value)
            add_dot(sums, (c, 1, t), value, value)


@Threaded
def backward(
    part: int,
    parts: int,
    x: ndarray,
    stencil: Stencil,
    shares: ndarray,
    maximum: bool,
    planes: ndarray,
    d_planes: ndarray,
    z: ndarray,
    dz: ndarray,
    dx: ndarray,
    accumulate: bool,
) -> None:
    """Compute the gradient of a pool's input `x`, from `dz`, the gradient of its output `z`.

    Of several equal maxima the first gets the gradient, as in PyTorch.

    Args:
        part, parts: This thread's number, and the number of threads.
        stencil: The tables of the window.
        shares: One over the number of real pixels in each output's window.
        maximum: Whether the pool takes the maximum, and not the mean.
        planes, d_planes: Scratch space, a plane for each thread.
        dx: Gets the result, which is added to it if `accumulate`.
    """
    channels, tiles, blocks, _ = z.shape
    zero, plane, d_plane = zeros(x), own(part, parts, planes), own(part, parts, d_planes)
    _fill(plane, -math.inf)
    for unit in share(part, parts, tiles * channels):
        t, c = divmod(unit, channels)
        _fill(d_plane, 0.0)
        for b in range(x.shape[2] if maximum else 0):
            scatter(plane, places(stencil.sources, b), 0, load(x, (c, t, b)))
        for b in range(blocks):
            centres, best, left = (
                places(stencil.centres, b),
                load(z, (c, t, b)),
                load(dz, (c, t, b)),
            )
            given = multiply(left, load(shares, (b,)))
            for k in range(stencil.starts[b], stencil.starts[b + 1]):
                offset = stencil.offsets[k]
                if maximum:
                    pixels = gather(plane, centres, offset)
                    given = if_less(pixels, best, zero, left)
                    left = if_less(pixels, best, left, zero)
                scatter(d_plane, centres, offset, add(gather(d_plane, centres, offset), given))
        for b in range(x.shape[2]):
            value = gather(d_plane, places(stencil.sources, b), 0)
            store(dx, (c, t, b), add(value, load(dx, (c, t, b))) if accumulate else value)
