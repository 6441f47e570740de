"""The tape, which runs the fused CPU kernels and records each one's backward step.

DARTS cells are made of four steps: convolve, pool, normalise and add. PyTorch's autograd sees a
whole tape as one operation. A node for every step would cost more than a small step does, and
could not add up gradients in place.

`Maps` are feature maps in tiles of eight images and blocks of eight pixels, and a band is a run of
blocks that fits the cache. A window's `reach` is the offsets that it reads along each axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fednas.models.levels.fused import convolutions, norms, pools
from fednas.models.levels.fused.maps import Maps
from fednas.models.levels.fused.memory import Pool, constant, scratch
from fednas.models.levels.fused.simd import BLOCK, LANES, PRODUCTS
from fednas.models.levels.fused.stencils import Size, Window, blocks_in, window
from fednas.models.levels.fused.threads import MOST_THREADS

BAND = 512  # blocks over all channels: 128 KB, so that a few such arrays fit the second cache
FEWEST_IN_A_BAND = 8
SPARE = max(PRODUCTS)  # channels, for `add_products`


class Leaf(NamedTuple):
    """A weight that the tape reads, and an array for its gradient, empty if that is unwanted."""

    values: np.ndarray
    gradient: np.ndarray

    def row(self, index: int) -> "Leaf":
        """Return one row of the weights as a leaf, whose gradient is a view of that row's."""
        gradient = self.gradient
        return Leaf(self.values[index], gradient[index] if len(gradient) else gradient.ravel())


class Tape:
    """One forward pass through a network's cells, and the steps that compute its gradients."""

    def __init__(self, images: int, pool: Pool, threads: int = 1) -> None:
        """Start a pass for that many `images`, with memory from `pool`, on up to `threads`."""
        self.images = images
        self.tiles = -(-images // LANES)
        self.threads = min(threads, self.tiles, MOST_THREADS)
        self.pool = pool
        self.dtype = pool.dtype
        self.recording = torch.is_grad_enabled()
        self.steps: list[Callable[[], None]] = []  # the backward steps, in forward order
        self.leaves: list[tuple[Tensor, np.ndarray]] = []  # each with its gradient
        self.counters: list[Tensor] = []  # of the BatchNorms that saw this batch
        self._fixed: dict[tuple[float, ...], Leaf] = {}
        # Empty arrays, by their number of axes, which stand for gradients that are not wanted.
        self._unwanted = [np.empty((0,) * axes, self.dtype) for axes in range(5)]

    def leaf(self, tensor: Tensor, *shape: int) -> Leaf:
        """View a weight tensor as an array of `shape`, and register it if it needs a gradient."""
        values = np.ascontiguousarray(tensor.numpy(force=True), self.dtype)
        if not (self.recording and tensor.requires_grad):
            return Leaf(values.reshape(shape), self._unwanted[len(shape)])
        gradient = np.zeros(values.shape, self.dtype)
        self.leaves.append((tensor, gradient))
        return Leaf(values.reshape(shape), gradient.reshape(shape))

    def fixed(self, value: float, *shape: int) -> Leaf:
        """Return a leaf of `shape` that is filled with the constant `value`, with no gradient."""
        key = (value, *shape)
        if key not in self._fixed:
            self._fixed[key] = Leaf(constant(value, shape, self.dtype), self._unwanted[len(shape)])
        return self._fixed[key]

    def new_maps(self, channels: int, size: Size, tracked: bool = False) -> Maps:
        """Borrow uninitialised maps of `size`, (height, width). `tracked` asks for a gradient."""
        loan = self.pool.lend((channels, self.tiles, blocks_in(size), BLOCK))
        return Maps(loan.array, size, tracked, loan)

    def _sums(self, channels: int) -> np.ndarray:
        """Allocate two zeroed sums for each channel and image: channels × 2 × tiles × LANES."""
        # A tile's sums lie together, so that two threads seldom write to one cache line.
        # Without the gap, a lone tile's would be contiguous, and every kernel would compile again.
        return np.zeros((self.tiles, channels, 3, LANES), self.dtype).transpose(1, 2, 0, 3)[:, :2]

    def _band(self, purpose: str, channels: int, blocks: int) -> np.ndarray:
        """Return scratch space, named by `purpose`, for each thread's channels × blocks."""
        # The odd length keeps the channels from all competing for the same few cache lines.
        shape = self.threads * (channels + SPARE), blocks | 1, BLOCK
        return scratch(purpose, shape, self.dtype)

    def convolve(
        self, x: Maps, stride: int, depthwise: Tensor | None, *parts: tuple[range, Tensor]
    ) -> Maps:
        """Apply a ReLU, a depthwise and a 1×1 convolution to `x`, ready for `normalise`.

        Args:
            stride: The depthwise window's stride.
            depthwise: Its weights, or None for a window of one pixel with weight 1.
            parts: For each group of output channels, the window's reach and the 1×1 weights.
        """
        channels = len(x.values)
        depthwise_leaf = (
            self.fixed(1, channels, 1) if depthwise is None else self.leaf(depthwise, channels, -1)
        )
        windows = [window(x.size, reach, stride, self.dtype, self.threads) for reach, _ in parts]
        pointwise_leaves = [self.leaf(weight, -1, channels) for _, weight in parts]
        z = self.new_maps(
            sum(len(pointwise.values) for pointwise in pointwise_leaves), windows[0].size
        )
        z.sums = self._sums(len(z.values))
        z.convolved = True
        first = 0
        for part_window, pointwise in zip(windows, pointwise_leaves, strict=True):
            self._convolve_into(z, first, x, part_window, depthwise_leaf, pointwise)
            first += len(pointwise.values)
        return z

    def _convolve_into(
        self, z: Maps, first: int, x: Maps, window: Window, depthwise: Leaf, pointwise: Leaf
    ) -> None:
        """Write pointwise(depthwise(relu(x))) into the channels of `z` from index `first` on.

        Args:
            window: The tables of the depthwise window's positions.
            depthwise: Its weights, channels × taps.
            pointwise: The 1×1 weights, outputs × channels.
        """
        outputs, channels = pointwise.values.shape
        band = min(x.values.shape[2], max(FEWEST_IN_A_BAND, BAND // channels))
        y = self._band("y", channels, band)
        common = x.values, *x.affine, window.forward, depthwise.values, band, y
        convolutions.forward_in_bands(
            *common, z.values, first, pointwise.values, z.sums, threads=self.threads
        )

        def backward() -> None:
            """From the gradient after z's norm, add to those of `x` and of both weights."""
            if z.behind_norm is None:
                return
            normed, terms = z.behind_norm
            if not first:  # the last part to be undone
                z.behind_norm = None
            dz = self._band("dz", outputs, band)
            dy = self._band("dy", channels, band + window.backward.halo)
            dx = x.sink(self.pool) if x.tracked else (self._unwanted[4], False)
            d_depthwise = d_pointwise = self._unwanted[4]
            if len(depthwise.gradient):
                d_depthwise = np.zeros((self.tiles, *depthwise.values.shape, LANES), self.dtype)
            if len(pointwise.gradient):
                d_pointwise = np.zeros(
                    (self.tiles, outputs + SPARE, channels + SPARE, 1), self.dtype
                )
            convolutions.backward_from_norm(
                *(*common, z.values, first, pointwise.values.T.copy(), window.backward),
                *(normed.gradient, normed.affine[0], terms, dz, dy, *dx, d_depthwise, d_pointwise),
                threads=self.threads,
            )
            for by_tile, leaf in ((d_depthwise, depthwise), (d_pointwise, pointwise)):
                for lanes in by_tile:
                    convolutions.add_lanes(lanes, leaf.gradient)

        if x.tracked or len(depthwise.gradient) or len(pointwise.gradient):
            z.tracked = True
            self.steps.append(backward)

    def pool_maps(self, x: Maps, reach: range, stride: int, maximum: bool) -> Maps:
        """Pool `x` over windows of that reach and stride: by `maximum`, or else by the mean."""
        size, stencil, _, shares = window(x.size, reach, stride, self.dtype, self.threads)
        z = self.new_maps(len(x.values), size, x.tracked)
        z.sums = self._sums(len(z.values))
        planes = scratch("x", stencil.plane.shape, self.dtype)
        reading = x.values, stencil, shares, maximum, planes
        pools.forward(*reading, z.values, z.sums, threads=self.threads)

        def backward() -> None:
            """Add the pooled maps' gradient, passed back through the pool, to that of `x`."""
            if z.gradient is not None:
                d_planes = scratch("dx", planes.shape, self.dtype)
                pools.backward(
                    *reading,
                    d_planes,
                    z.values,
                    z.gradient,
                    *x.sink(self.pool),
                    threads=self.threads,
                )

        if z.tracked:
            self.steps.append(backward)
        return z

    def normalise(self, z: Maps, norm: Any, weight: Leaf | None = None) -> Maps:
        """Return weight·norm(z), as a scale and shift that the next kernel applies to the pixels.

        Args:
            norm: A BatchNorm2d, a GroupNorm of one group, or None for no norm.
            weight: A factor for each image, by default 1.
        """
        channels = len(z.values)
        weight = weight or self.fixed(1, self.images)
        gamma, beta = self.fixed(1, channels), self.fixed(0, channels)
        # With no norm at all, the mean is 0 and the variance 1.
        source = norms.FIXED
        mean, variance = beta.values, gamma.values
        momentum = eps = 0.0
        if isinstance(norm, nn.GroupNorm):
            source = norms.PER_IMAGE
            eps = norm.eps
        elif norm is not None:
            source = norms.PER_CHANNEL if norm.training else norms.FIXED
            eps = norm.eps
            buffers = norm._buffers  # several times quicker than as attributes
            mean, variance = buffers["running_mean"].numpy(), buffers["running_var"].numpy()
            if norm.training and norm.track_running_stats:
                momentum = float(norm.momentum)
                self.counters.append(buffers["num_batches_tracked"])
        if norm is not None and norm.affine:
            gamma, beta = self.leaf(norm.weight, channels), self.leaf(norm.bias, channels)
        counts = z.size[0] * z.size[1], self.images, source
        factors = gamma.values, beta.values, weight.values
        gradients = gamma.gradient, beta.gradient, weight.gradient
        moments = np.zeros((self.images if source == norms.PER_IMAGE else channels, 2))
        shape = channels, self.tiles, LANES
        scale, shift = np.zeros(shape, self.dtype), np.zeros(shape, self.dtype)
        sums = self._sums(channels) if z.sums is None else z.sums
        norms.forward(sums, *counts, mean, variance, momentum, eps, *factors, moments, scale, shift)
        result = z.scaled(scale, shift, z.tracked or any(map(len, gradients)))

        def backward() -> None:
            """Pass the result's gradient back to the norm's parameters, the weight and `z`."""
            g = result.gradient
            if g is None:
                return
            sums = self._sums(channels)
            norms.add_gradient_sums(g, z.values, sums, threads=self.threads)
            norms.backward(sums, *counts, *factors, moments, np.zeros(moments.shape), *gradients)
            if z.tracked and z.convolved:
                z.behind_norm = result, sums
            elif z.tracked:
                norms.propagate(g, z.values, scale, sums, *z.sink(self.pool), threads=self.threads)

        if result.tracked:
            self.steps.append(backward)
        return result

    def add(self, node: Maps, term: Maps, accumulate: bool = True) -> None:
        """Add `term` to `node` in place, or with `accumulate` false overwrite the node with it.

        The term must come from `normalise`, and have no other use.
        """
        norms.add_scaled(term.values, *term.affine, node.values, accumulate, threads=self.threads)
        if term.tracked:
            node.track()
            self.steps.append(lambda: term.share_gradient(node))

    def rewind(self) -> None:
        """Run the backward steps to fill the leaves' gradients, freeing each step's memory."""
        while self.steps:
            self.steps.pop()()
