"""ReLU, depthwise and pointwise convolution in one kernel, a tile of images at a time.

    y = depthwise(relu(scale·x + shift)),  z = pointwise(y)

`scale` and `shift` are the norm before, and `sums` is for the norm after. y exists for one tile
only, in `scratch`, and is computed again for the weights' gradients. Indices: c is an input
channel, o an output channel, t a tile of images and b a block of pixels.
"""

from numpy import ndarray

from fednas.models.levels.fused.compiling import inlined, kernel
from fednas.models.levels.fused.simd import (
    LANES,
    Value,
    add,
    add_dot,
    add_sum,
    fma,
    gather,
    if_less,
    load,
    per_image,
    places,
    prefetch,
    scatter,
    splat,
    store,
    zeros,
)
from fednas.models.levels.fused.stencils import Stencil


@inlined
def _activate(x: ndarray, scale: ndarray, shift: ndarray, c: int, t: int, into: Stencil) -> None:
    slope, level, zero = per_image(scale, (c, t)), per_image(shift, (c, t)), zeros(x)
    for b in range(len(into.sources)):
        value = fma(load(x, (c, t, b)), slope, level)
        scatter(into.plane, places(into.sources, b), 0, if_less(value, zero, zero, value))


@inlined
def _depthwise(weights: ndarray, c: int, stencil: Stencil, b: int) -> Value:
    centres, total = places(stencil.centres, b), zeros(weights)
    for k in range(stencil.starts[b], stencil.starts[b + 1]):
        pixels = gather(stencil.plane, centres, stencil.offsets[k])
        total = fma(splat(weights, (c, stencil.taps[k])), pixels, total)
    return total


@inlined
def _pointwise(weights: ndarray, o: int, channels: ndarray, b: int) -> Value:
    total = zeros(weights)
    for c in range(weights.shape[1]):
        total = fma(splat(weights, (o, c)), load(channels, (b, c)), total)
    return total


@kernel
def forward(
    x: ndarray,
    scale: ndarray,
    shift: ndarray,
    stencil: Stencil,
    depthwise: ndarray,
    pointwise: ndarray,
    y: ndarray,
    z: ndarray,
    sums: ndarray,
) -> None:
    """Fills z, and adds each image's Σz and Σz² to `sums`."""
    outputs, tiles, blocks, _ = z.shape
    for t in range(tiles):
        for c in range(len(x)):
            _activate(x, scale, shift, c, t, stencil)
            for b in range(blocks):
                if c < outputs:
                    prefetch(z, (c, t, b))
                store(y, (b, c), _depthwise(depthwise, c, stencil, b))
        for b in range(blocks):
            for o in range(outputs):
                value = _pointwise(pointwise, o, y, b)
                store(z, (o, t, b), value)
                add_sum(sums, (o, 0, t), value)
                add_dot(sums, (o, 1, t), value, value)


@kernel
def backward(
    x: ndarray,
    scale: ndarray,
    shift: ndarray,
    stencil: Stencil,
    transposed: Stencil,
    depthwise: ndarray,
    pointwise_transposed: ndarray,
    y: ndarray,
    dy: ndarray,
    column: ndarray,
    dz: ndarray,
    dx: ndarray,
    accumulate: bool,
    d_depthwise: ndarray,
    d_pointwise: ndarray,
) -> None:
    """From dz to the gradient of scale·x + shift, and those of the weights for each lane.

    An empty array stands for a gradient that is not wanted.
    """
    outputs, tiles, blocks, _ = dz.shape
    for t in range(tiles):
        if len(d_pointwise):  # y again
            for c in range(len(x)):
                _activate(x, scale, shift, c, t, stencil)
                for b in range(blocks):
                    store(y, (b, c), _depthwise(depthwise, c, stencil, b))
        for b in range(blocks):  # back through the pointwise convolution
            for o in range(outputs):
                value = load(dz, (o, t, b))
                store(column, (0, o), value)
                for c in range(d_pointwise.shape[1]):
                    add_dot(d_pointwise, (o, c), value, load(y, (b, c)))
            for c in range(len(x)):
                prefetch(x, (c, t, b))
                store(dy, (c, b), _pointwise(pointwise_transposed, c, column, 0))
        for c in range(len(x)):  # back through the depthwise convolution and the ReLU
            for b in range(blocks):
                scatter(transposed.plane, places(transposed.sources, b), 0, load(dy, (c, b)))
            slope, level, zero = per_image(scale, (c, t)), per_image(shift, (c, t)), zeros(x)
            for b in range(dx.shape[2]):
                value = _depthwise(depthwise, c, transposed, b)
                value = if_less(zero, fma(load(x, (c, t, b)), slope, level), value, zero)
                store(dx, (c, t, b), add(value, load(dx, (c, t, b))) if accumulate else value)
            for b in range(x.shape[2] if len(d_depthwise) else 0):
                value = fma(load(x, (c, t, b)), slope, level)
                value, centres = if_less(value, zero, zero, value), places(transposed.centres, b)
                for k in range(transposed.starts[b], transposed.starts[b + 1]):
                    pixels = gather(transposed.plane, centres, transposed.offsets[k])
                    add_dot(d_depthwise, (c, transposed.taps[k]), value, pixels)


@kernel
def add_lanes(lanes: ndarray, gradient: ndarray) -> None:
    """Adds each weight's lanes to its gradient."""
    for row in range(lanes.shape[0]):
        for column in range(lanes.shape[1]):
            total = gradient[row, column]
            for lane in range(LANES):
                total += lanes[row, column, lane]
            gradient[row, column] = total
