"""Generates images whose class needs a large enough receptive field, as a control for searches.

Each row is 16 cells wide, and each cell is dark or bright. A row repeats itself at two distances:

- near: every second cell equals the one before it, or is its opposite;
- far: the right half equals the left half, or is its opposite.

Each repetition is an "echo". For each echo, a coin flip makes it equal or opposite in the whole
image, and that is the class. All else is random, so a window narrower than half of the image says
nothing about the far echo.
"""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fednas.data.files.cache import cached_pixels
from fednas.data.images import ImageSet, Shard, array_id
from fednas.data.reader import Reader
from fednas.errors import FedNASError
from fednas.options import Count
from fednas.seeding import stream

Echo = Literal["near", "far"]
CELLS = 16  # in a row
CLASSES = "equal", "opposite"
# In pixel values.
GREY = 128
CONTRAST = 48  # how far a cell lies above or below grey
NOISE = 24  # a standard deviation


class Echoes(Reader):
    """The reader of `dataset=echoes`, in which one of the two echoes labels each site's images.

    The images are the same for every seed.
    """

    declares_sites = True

    sites: Annotated[tuple[Echo, ...], Field(min_length=1)]  # the echo that labels each site
    site_images: Count  # the number of images at each site

    def read(self) -> ImageSet:
        """Generate every site's images, and return them as training images owned by their sites."""
        if self.root is not None:
            raise FedNASError("dataset=echoes is generated, and reads no dataset.root. Remove it.")
        images, near, far = draw(len(self.sites) * self.site_images, self.size)
        pixels = cached_pixels("echoes", array_id(images), images.shape, lambda: images)
        labels = np.where(np.repeat(self.sites, self.site_images) == "near", near, far)
        names = [f"{echo}-{number}" for number, echo in enumerate(self.sites, start=1)]
        owners = np.repeat(names, self.site_images)
        everything = Shard(np.arange(len(labels)), labels)
        train = everything[self.within_limit(labels, owners)]
        return ImageSet(pixels, CLASSES, train, Shard.empty(), owners=owners)


def draw(count: int, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw images with both echoes.

    Args:
        count: The number of images.
        size: Their height and width in pixels. The width should be a multiple of 16.

    Returns:
        The images as uint8, count × 1 × height × width, and then each one's near and far class.
    """
    rng = stream(0, "echo images")
    height, width = size
    near, far = rng.integers(2, size=(2, count))
    near_sign, far_sign = 1 - 2 * near[:, None, None], 1 - 2 * far[:, None, None]
    free = rng.choice([-1, 1], size=(count, (height + 1) // 2, CELLS // 4))
    left = np.stack([free, near_sign * free], axis=-1).reshape(count, -1, CELLS // 2)
    cells = np.concatenate([left, far_sign * left], axis=-1)
    signs = cells[:, np.arange(height) // 2][:, :, np.arange(width) * CELLS // width]
    images = GREY + CONTRAST * signs + rng.normal(0, NOISE, signs.shape)
    return images.round().clip(0, 255).astype(np.uint8)[:, None], near, far
