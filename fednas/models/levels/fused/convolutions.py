"""ReLU, depthwise and pointwise convolution in one Numba kernel, for a CPU.

    y = depthwise(relu(scale·x + shift)),  z = pointwise(y)

`scale` and `shift` are the norm before, and `sums` is for the norm after. Maps are channels × tiles
× blocks, where a tile is eight images and a block, one `Value`, is eight of their pixels. y exists
only for one band of blocks, which stays in the cache, and is computed again for the weights'
gradients. A `plane` is a padded copy of one channel, in which a `stencil` locates a window's taps.

Indices: c is an input channel, o an output channel, t a tile and b a block.
"""

from numpy import ndarray

from fednas.models.levels.fused.compiling import inlined, kernel
from fednas.models.levels.fused.simd import (
    PAIRED,
    PRODUCTS,
    Value,
    add,
    add_dot,
    add_products,
    add_sum,
    fma,
    gather,
    if_less,
    load,
    load_from,
    per_image,
    places,
    prefetch,
    scatter,
    splat,
    store,
    zeros,
)
from fednas.models.levels.fused.stencils import Stencil
from fednas.models.levels.fused.threads import Threaded, own, share


@inlined
def _depthwise(weights: ndarray, c: int, stencil: Stencil, plane: ndarray, b: int) -> Value:
    """Return block b of the convolution of `plane` with channel c's window in `weights`."""
    total = zeros(weights)
    if stencil.in_a_row:
        for k in range(stencil.starts[b], stencil.starts[b + 1]):
            pixels = load_from(plane, stencil.centres[b, 0] + stencil.offsets[k])
            total = fma(splat(weights, (c, stencil.taps[k])), pixels, total)
        return total
    centres = places(stencil.centres, b)
    for k in range(stencil.starts[b], stencil.starts[b + 1]):
        pixels = gather(plane, centres, stencil.offsets[k])
        total = fma(splat(weights, (c, stencil.taps[k])), pixels, total)
    return total


@inlined
def _add_to_taps(lanes: ndarray, value: Value, stencil: Stencil, plane: ndarray, b: int) -> None:
    """Add block b's share to the gradient of one channel's depthwise weights.

    Each tap's row of `lanes` gains, by image, the sum of `value` times the plane at that tap.
    """
    if stencil.in_a_row:
        centre = stencil.centres[b, 0]
        for k in range(stencil.starts[b], stencil.starts[b + 1]):
            add_dot(lanes, (stencil.taps[k],), value, load_from(plane, centre + stencil.offsets[k]))
        return
    centres = places(stencil.centres, b)
    for k in range(stencil.starts[b], stencil.starts[b + 1]):
        add_dot(lanes, (stencil.taps[k],), value, gather(plane, centres, stencil.offsets[k]))


@inlined
def _pointwise(weights: ndarray, o: int, channels: ndarray, b: int) -> tuple[Value, Value]:
    """Return outputs o and o + 1 of the 1×1 convolution with `weights`, for block b of `channels`.

    Unless `PAIRED`, the second is unused, and so is not computed.
    """
    one, other, beside = zeros(weights), zeros(weights), min(o + 1, len(weights) - 1)
    for c in range(weights.shape[1]):
        value = load(channels, (c, b))
        one = fma(splat(weights, (o, c)), value, one)
        other = fma(splat(weights, (beside, c)), value, other)
    return one, other


@inlined
def _fill_band(
    x: ndarray,
    scale: ndarray,
    shift: ndarray,
    stencil: Stencil,
    plane: ndarray,
    depthwise: ndarray,
    t: int,
    start: int,
    stop: int,
    y: ndarray,
) -> None:
    """Fill `y` with depthwise(relu(scale·x + shift)), for tile t's blocks `start` to `stop`."""
    zero, last = zeros(x), len(x) - 1
    for c in range(len(x)):
        slope, level = per_image(scale, (c, t)), per_image(shift, (c, t))
        for b in range(stencil.reads[start, 0], stencil.reads[stop - 1, 1]):
            prefetch(x, (min(c + 1, last), t, b))
            value = fma(load(x, (c, t, b)), slope, level)
            scatter(plane, places(stencil.sources, b), 0, if_less(value, zero, zero, value))
        for b in range(start, stop):
            store(y, (c, b - start), _depthwise(depthwise, c, stencil, plane, b))


@inlined
def _put(z: ndarray, sums: ndarray, o: int, t: int, b: int, value: Value) -> None:
    """Store the block `value` in z, and add each image's Σz and Σz² over it to `sums`."""
    prefetch(z, (o, t, min(b + 2, z.shape[2] - 1)))
    store(z, (o, t, b), value)
    add_sum(sums, (o, 0, t), value)
    add_dot(sums, (o, 1, t), value, value)


@Threaded
def forward_in_bands(
    part: int,
    parts: int,
    x: ndarray,
    scale: ndarray,
    shift: ndarray,
    stencil: Stencil,
    depthwise: ndarray,
    band: int,
    ys: ndarray,
    z: ndarray,
    first: int,
    pointwise: ndarray,
    sums: ndarray,
) -> None:
    """Compute z = pointwise(depthwise(relu(scale·x + shift))), for this thread's tiles.

    Args:
        part, parts: This thread's number, and the number of threads.
        x: The input maps, to which `scale` and `shift` apply, by channel and image.
        stencil: The tables of the depthwise window.
        depthwise: Its weights, channels × taps.
        band: The number of blocks to work on at a time.
        ys: Scratch space for a band of y.
        z: The output maps, which are written from channel `first` on.
        pointwise: The 1×1 weights, outputs × channels.
        sums: Gains each image's Σz and Σz², by channel.
    """
    _, tiles, blocks, _ = z.shape
    outputs, y, plane = len(pointwise), own(part, parts, ys), own(part, parts, stencil.plane)
    for t in share(part, parts, tiles):
        for start in range(0, blocks, band):
            stop = min(start + band, blocks)
            _fill_band(x, scale, shift, stencil, plane, depthwise, t, start, stop, y)
            for b in range(start, stop):
                for o in range(0, outputs, 1 + PAIRED):
                    one, other = _pointwise(pointwise, o, y, b - start)
                    _put(z, sums, first + o, t, b, one)
                    if PAIRED and o + 1 < outputs:
                        _put(z, sums, first + o + 1, t, b, other)


@Threaded
def backward_from_norm(
    part: int,
    parts: int,
    x: ndarray,
    scale: ndarray,
    shift: ndarray,
    stencil: Stencil,
    depthwise: ndarray,
    band: int,
    ys: ndarray,
    z: ndarray,
    first: int,
    pointwise_transposed: ndarray,
    transposed: Stencil,
    g: ndarray,
    direct: ndarray,
    terms: ndarray,
    dzs: ndarray,
    dys: ndarray,
    dx: ndarray,
    accumulate: bool,
    d_depthwise: ndarray,
    d_pointwise: ndarray,
) -> None:
    """Compute the gradients of `forward_in_bands`, from the gradient after z's norm.

    An empty array stands for a gradient that is not wanted.

    Args:
        part, parts: This thread's number, and the number of threads.
        x: The input maps, to which `scale` and `shift` apply, by channel and image.
        stencil: The tables of the depthwise window.
        depthwise: Its weights, channels × taps.
        band: The number of blocks to work on at a time.
        ys: Scratch space for a band of y.
        z: The forward pass's output, of which the channels from `first` on count.
        pointwise_transposed: The 1×1 weights, channels × outputs.
        transposed: The tables of the window, from y back to x.
        g: The gradient of the normalised z.
        direct, terms: The norm's scale and its two terms. dz is what `norms.propagate` would give.
        dzs, dys: Scratch space. dy is a ring of the blocks that a band of x needs.
        dx: Gets the gradient of scale·x + shift, which is added to it if `accumulate`.
        d_depthwise, d_pointwise: Gain the weights' gradients, by tile.
    """
    channels, tiles, blocks, _ = x.shape
    outputs, ring, zero = pointwise_transposed.shape[1], dys.shape[1], zeros(x)
    y, dz, dy = own(part, parts, ys), own(part, parts, dzs), own(part, parts, dys)
    plane, d_plane = own(part, parts, stencil.plane), own(part, parts, transposed.plane)
    for t in share(part, parts, tiles):
        done = 0
        for start in range(0, blocks, band):
            stop = min(start + band, blocks)
            low, high = transposed.reads[start, 0], transposed.reads[stop - 1, 1]
            while done < high:  # back through the norm and the pointwise convolution
                count = min(high - done, band)
                for b in range(done, done + count):
                    kept = b - done if len(d_pointwise) else 0
                    for o in range(first, first + outputs):
                        prefetch(z, (o, t, min(b + 1, z.shape[2] - 1)))
                        prefetch(g, (o, t, min(b + 1, z.shape[2] - 1)))
                        level, slope = per_image(terms, (o, 0, t)), per_image(terms, (o, 1, t))
                        value = fma(load(z, (o, t, b)), slope, level)
                        value = fma(load(g, (o, t, b)), per_image(direct, (o, t)), value)
                        store(dz, (o - first, kept), value)
                    place = b % ring
                    for c in range(0, channels, 1 + PAIRED):
                        one, other = _pointwise(pointwise_transposed, c, dz, kept)
                        store(dy, (c, place), one)
                        if PAIRED and c + 1 < channels:
                            store(dy, (c + 1, place), other)
                if len(d_pointwise):
                    _fill_band(x, scale, shift, stencil, plane, depthwise, t, done, done + count, y)
                    for o in range(0, outputs, PRODUCTS[0]):
                        for c in range(0, channels, PRODUCTS[1]):
                            add_products(d_pointwise[t], (o, c), dz, y, count)
                done += count
            for c in range(channels):  # back through the depthwise convolution and the ReLU
                place = low % ring
                for b in range(low, high):
                    scatter(d_plane, places(transposed.sources, b), 0, load(dy, (c, place)))
                    place = place + 1 if place + 1 < ring else 0
                slope, level = per_image(scale, (c, t)), per_image(shift, (c, t))
                following = min(c + 1, channels - 1)
                for b in range(start, stop if len(dx) else start):
                    prefetch(x, (following, t, b))
                    prefetch(dx, (following, t, b))
                    value = _depthwise(depthwise, c, transposed, d_plane, b)
                    value = if_less(zero, fma(load(x, (c, t, b)), slope, level), value, zero)
                    store(dx, (c, t, b), add(value, load(dx, (c, t, b))) if accumulate else value)
                for b in range(start, stop if len(d_depthwise) else start):
                    value = fma(load(x, (c, t, b)), slope, level)
                    value = if_less(value, zero, zero, value)
                    _add_to_taps(d_depthwise[t, c], value, transposed, d_plane, b)


@kernel
def add_lanes(lanes: ndarray, gradient: ndarray) -> None:
    """Add the partial sums in `lanes`, rows × columns × lanes, to `gradient`, rows × columns."""
    for row in range(len(gradient)):
        for column in range(gradient.shape[1]):
            total = gradient[row, column]
            for lane in range(lanes.shape[2]):
                total += lanes[row, column, lane]
            gradient[row, column] = total
