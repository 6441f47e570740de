"""BatchNorm, one-group GroupNorm, a mixing weight and drop path, all as one scale and shift.

    weight·(γ·(z − mean)·rstd + β) = scale·z + shift,  where rstd = 1 / √(variance + eps)

`scale` and `shift` have a number for each channel c and image n. Whichever Numba kernel reads the
maps z next applies them, so the normalised maps are never stored. Maps come in tiles t of eight
images, and blocks b of eight pixels. Scale and shift are zero for the images that only fill up the
last tile, which therefore stay zero everywhere. A `Threaded` kernel does share `part` of `parts`.
"""

import math

from numpy import ndarray

from fednas.models.levels.fused.compiling import kernel
from fednas.models.levels.fused.simd import (
    LANES,
    add,
    add_dot,
    add_sum,
    fma,
    load,
    per_image,
    store,
)
from fednas.models.levels.fused.threads import Threaded, share

# The `source` of mean and variance: stored values, the batch (BatchNorm) or the image (GroupNorm).
FIXED, PER_CHANNEL, PER_IMAGE = range(3)


@kernel
def forward(
    sums: ndarray,
    pixels: int,
    images: int,
    source: int,
    running_mean: ndarray,
    running_var: ndarray,
    momentum: float,
    eps: float,
    gamma: ndarray,
    beta: ndarray,
    weight: ndarray,
    moments: ndarray,
    scale: ndarray,
    shift: ndarray,
) -> None:
    """Compute a norm's `scale` and `shift`, without touching any pixel.

    Args:
        sums: Σz and Σz², for each channel and image.
        pixels, images: The number of pixels in a map, and of images in the batch.
        source: Where the mean and the variance come from.
        running_mean, running_var: Read if `source` is FIXED, and otherwise moved by `momentum`.
        gamma, beta: The norm's γ and β for each channel.
        weight: A factor for each image.
        moments: Starts as zeros, and gets the mean and rstd of each channel or image.
    """
    channels = len(gamma)
    count = pixels * (channels if source == PER_IMAGE else images)
    for c in range(0 if source == FIXED else channels):
        for n in range(images):
            group = n if source == PER_IMAGE else c
            moments[group, 0] += sums[c, 0, n // LANES, n % LANES]
            moments[group, 1] += sums[c, 1, n // LANES, n % LANES]
    for group in range(len(moments)):
        mean = moments[group, 0] / count
        variance = moments[group, 1] / count - mean * mean
        variance = 0.0 if variance < 0 else variance
        if source == FIXED:
            mean, variance = running_mean[group], running_var[group]
        elif momentum > 0:
            unbiased = variance * count / (count - 1 if count > 1 else 1)
            running_mean[group] += momentum * (mean - running_mean[group])
            running_var[group] += momentum * (unbiased - running_var[group])
        moments[group, 0], moments[group, 1] = mean, 1 / math.sqrt(variance + eps)
    for c in range(channels):
        for n in range(images):
            group = n if source == PER_IMAGE else c
            slope = gamma[c] * moments[group, 1]
            scale[c, n // LANES, n % LANES] = weight[n] * slope
            shift[c, n // LANES, n % LANES] = weight[n] * (beta[c] - slope * moments[group, 0])


@Threaded
def add_scaled(
    part: int,
    parts: int,
    z: ndarray,
    scale: ndarray,
    shift: ndarray,
    node: ndarray,
    accumulate: bool,
) -> None:
    """Add scale·z + shift to the maps `node`, or overwrite them with it unless `accumulate`."""
    channels, tiles, blocks, _ = z.shape
    for unit in share(part, parts, tiles * channels):
        t, c = divmod(unit, channels)
        slope, level = per_image(scale, (c, t)), per_image(shift, (c, t))
        for b in range(blocks):
            value = fma(load(z, (c, t, b)), slope, level)
            store(node, (c, t, b), add(value, load(node, (c, t, b))) if accumulate else value)


@Threaded
def add_gradient_sums(part: int, parts: int, g: ndarray, z: ndarray, sums: ndarray) -> None:
    """Add Σg and Σg·z to `sums`, by channel and image. g is the gradient of scale·z + shift."""
    channels, tiles, blocks, _ = z.shape
    for unit in share(part, parts, tiles * channels):
        t, c = divmod(unit, channels)
        for b in range(blocks):
            value = load(g, (c, t, b))
            add_sum(sums, (c, 0, t), value)
            add_dot(sums, (c, 1, t), value, load(z, (c, t, b)))


@kernel
def backward(
    sums: ndarray,
    pixels: int,
    images: int,
    source: int,
    gamma: ndarray,
    beta: ndarray,
    weight: ndarray,
    moments: ndarray,
    d_moments: ndarray,
    d_gamma: ndarray,
    d_beta: ndarray,
    d_weight: ndarray,
) -> None:
    """Compute the gradients of γ, β and the weight, and the terms that `propagate` needs.

    Args:
        sums: Σg and Σg·z, for each channel and image. They are overwritten with those terms.
        pixels, images: The number of pixels in a map, and of images in the batch.
        source: Where the mean and the variance come from.
        gamma, beta, weight, moments: As `forward` had and left them.
        d_moments: Zeroed scratch space, in the shape of `moments`.
        d_gamma, d_beta, d_weight: Gain their gradients, unless they are empty.
    """
    channels = len(gamma)
    count = pixels * (channels if source == PER_IMAGE else images)
    for c in range(channels):
        for n in range(images):
            group = n if source == PER_IMAGE else c
            plain = sums[c, 0, n // LANES, n % LANES]
            normed = sums[c, 1, n // LANES, n % LANES] - moments[group, 0] * plain
            normed *= moments[group, 1]
            if len(d_weight):
                d_weight[n] += gamma[c] * normed + beta[c] * plain
            if len(d_gamma):
                d_gamma[c] += weight[n] * normed
            if len(d_beta):
                d_beta[c] += weight[n] * plain
            d_moments[group, 0] += weight[n] * gamma[c] * plain
            d_moments[group, 1] += weight[n] * gamma[c] * normed
    share = 0.0 if source == FIXED else 1 / count
    for c in range(channels):
        for n in range(images):
            group = n if source == PER_IMAGE else c
            mean, rstd = moments[group, 0], moments[group, 1]
            slope = -rstd * rstd * d_moments[group, 1] * share
            sums[c, 0, n // LANES, n % LANES] = -rstd * d_moments[group, 0] * share - slope * mean
            sums[c, 1, n // LANES, n % LANES] = slope


@Threaded
def propagate(
    part: int,
    parts: int,
    g: ndarray,
    z: ndarray,
    scale: ndarray,
    terms: ndarray,
    dz: ndarray,
    accumulate: bool,
) -> None:
    """Compute z's gradient: scale·g, plus what reaches z through the mean and the variance.

    Args:
        g: The gradient of scale·z + shift.
        terms: From `backward`: a constant and a factor of z, for each channel and image.
        dz: Gets the result, which is added to it if `accumulate`.
    """
    channels, tiles, blocks, _ = z.shape
    for unit in share(part, parts, tiles * channels):
        t, c = divmod(unit, channels)
        direct = per_image(scale, (c, t))
        level, slope = per_image(terms, (c, 0, t)), per_image(terms, (c, 1, t))
        for b in range(blocks):
            value = fma(load(g, (c, t, b)), direct, fma(load(z, (c, t, b)), slope, level))
            store(dz, (c, t, b), add(value, load(dz, (c, t, b))) if accumulate else value)
