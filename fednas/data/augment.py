"""Normalises and augments images, a whole batch at a time, on the batch's device.

A batch is a tensor of images × channels × height × width. "Pixels" hold values from 0 to 255, and
"images" are normalised for a network.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fednas.errors import FedNASError
from fednas.on_device import constant, to_device
from fednas.options import CountOrZero, Options, Positive

CROP_AREAS = (0.25, 1.0)  # the range of a random crop's share of the image's area
CROP_ASPECTS = (3 / 4, 4 / 3)


class Augmentation(Options):
    """The `dataset.augment.*` settings. Calling an instance augments and normalises a batch.

    Attributes:
        mean: The mean to subtract, on a scale of 0 to 1: one value, or one for each channel. It is
            a constant, because a mean measured on clients' images would leak them.
        std: The standard deviation to divide by, given in the same way.
        shift: The largest random shift along each axis, in pixels.
        resized_crop: Whether to crop a random region and enlarge it to the full size.
        flip: Whether to mirror half of the images from left to right.
        cutout: The side of a random square to blank, in pixels, or 0 for none.
    """

    mean: tuple[float, ...] = (0.5,)
    std: tuple[Positive, ...] = (0.5,)
    shift: CountOrZero = 0
    resized_crop: bool = False
    flip: bool = False
    cutout: CountOrZero = 0

    def require_channels(self, channels: int) -> None:
        """Raise an error unless `mean` and `std` suit images with this number of channels."""
        for key, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels):
                raise FedNASError(
                    f"dataset.augment.{key} has {len(values)} values. Give one, or one for each "
                    f"of the images' channels ({channels})."
                )

    def normalise(self, pixels: Tensor) -> Tensor:
        """Standardise a batch of pixel values from 0 to 255 by `mean` and `std`, giving floats."""
        mean, std = (constant(values, pixels.device) * 255 for values in (self.mean, self.std))
        return (pixels - mean[:, None, None]).div_(std[:, None, None])

    def __call__(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        """Augment a batch of pixels with random draws from `rng`, and return it normalised."""
        if self.resized_crop:
            pixels = _resized_crop(pixels.float(), rng)
        if self.shift:
            pixels = _shift(pixels, self.shift, rng)
        if self.flip:
            flipped = to_device(rng.random(len(pixels)) < 0.5, pixels.device)
            pixels = torch.where(flipped[:, None, None, None], pixels.flip(-1), pixels)
        images = self.normalise(pixels)
        return _cutout(images, self.cutout, rng) if self.cutout else images


def rescale(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize a batch of images with an antialiased bilinear filter.

    Args:
        pixels: uint8 on the CPU, where the result equals that of Pillow's bilinear filter.
        size: The new height and width.
    """
    if pixels.shape[2:] == size:
        return pixels
    pixels = pixels.contiguous(memory_format=torch.channels_last)  # three times as quick
    return F.interpolate(pixels, size, mode="bilinear", antialias=True)


def _shift(pixels: Tensor, max_shift: int, rng: np.random.Generator) -> Tensor:
    """Shift each image at random by up to `max_shift` pixels on each axis, and pad with black."""
    count, _, height, width = pixels.shape
    windows = F.pad(pixels, (max_shift,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = to_device(rng.integers(2 * max_shift + 1, size=(2, count)), pixels.device)
    return windows[torch.arange(count, device=pixels.device), :, top, left]


def _resized_crop(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Crop a random region of each float image, and resize it to the image's full size."""
    count = len(pixels)
    area = rng.uniform(*CROP_AREAS, count)
    aspect = np.exp(rng.uniform(np.log(CROP_ASPECTS[0]), np.log(CROP_ASPECTS[1]), count))
    sides = np.minimum(1, np.sqrt([area * aspect, area / aspect]))
    transform = np.zeros((count, 2, 3), dtype=np.float32)
    transform[:, 0, 0], transform[:, 1, 1] = sides
    transform[:, :, 2] = ((1 - sides) * rng.uniform(-1, 1, sides.shape)).T
    theta = to_device(transform, pixels.device)
    grid = F.affine_grid(theta, list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)


def _cutout(images: Tensor, side: int, rng: np.random.Generator) -> Tensor:
    """Zero a square of `side` pixels at a random place in each image (DeVries and Taylor, 2017)."""

    def covered(length: int) -> Tensor:
        """Draw a mask, images × length, of the positions that the squares cover on one axis."""
        offset = np.arange(length) - rng.integers(length, size=(len(images), 1)) + side // 2
        return to_device((offset >= 0) & (offset < side), images.device)

    rows, columns = covered(images.shape[2]), covered(images.shape[3])
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)
