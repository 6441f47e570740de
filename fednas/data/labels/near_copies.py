"""Finds images that were rescaled or compressed again, by comparing tiny grey thumbnails."""

from typing import NamedTuple

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 10  # of a thumbnail, in pixels
# Thumbnails are compared at mean 0 and deviation 1, by their largest difference in any pixel:
# compression spreads its error, while a different picture differs clearly somewhere.
MAX_DIFFERENCE = 0.33
MIN_CONTRAST = 1.0  # in grey levels. A flatter thumbnail tells nothing
NEIGHBOURS = 24  # how many similar images each image is compared with in full
FREQUENCIES = 3  # the lowest DCT frequencies along each axis, by which neighbours are looked up
SEARCH_RADIUS = 1.5  # among those frequencies. The search is exact within half of it
IMAGES_AT_ONCE = 1024


class Pair(NamedTuple):
    """Two images that look alike, as their positions, and how much their thumbnails differ."""

    difference: float
    first: int
    second: int


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Shrink a uint8 image of channels × height × width to a grey thumbnail, 1 × side × side."""
    if len(pixels) == 3:
        grey = Image.fromarray(pixels.transpose(1, 2, 0)).convert("L")
    else:
        grey = Image.fromarray(pixels.mean(axis=0).round().astype(np.uint8))
    return np.asarray(grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.LANCZOS))[None]


def find_near_copies(thumbnails: np.ndarray) -> list[Pair]:
    """List the pairs of images that seem to show one picture, the most alike first.

    Each image is compared with a fixed number of neighbours, so time grows about linearly.

    Args:
        thumbnails: uint8, images × 1 × side × side. A pair holds two positions in this array.
    """
    from scipy.fft import dctn  # slow to import, as is the next
    from scipy.spatial import KDTree

    values = thumbnails.reshape(-1, THUMBNAIL_SIDE * THUMBNAIL_SIDE).astype(np.float32)
    positions = np.flatnonzero(values.std(axis=1) >= MIN_CONTRAST)
    if len(positions) < 2:
        return []
    values = values[positions]
    values = (values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)
    spectra = dctn(values.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE), axes=(1, 2), norm="ortho")
    keys = spectra[:, :FREQUENCIES, :FREQUENCIES].reshape(len(values), -1)
    tree = KDTree(keys)
    # The tree gives the index past the end for a neighbour that it did not find.
    padded = np.vstack([values, np.full_like(values[:1], np.inf)])

    pairs = set()
    for start in range(0, len(values), IMAGES_AT_ONCE):
        batch = slice(start, start + IMAGES_AT_ONCE)
        _, neighbours = tree.query(keys[batch], NEIGHBOURS, 1, distance_upper_bound=SEARCH_RADIUS)
        differences = np.abs(padded[neighbours] - values[batch, None]).max(axis=2)
        # Where many images look alike, as scans do, a copy must be far closer than the others.
        limits = np.minimum(MAX_DIFFERENCE, np.median(differences, axis=1, keepdims=True) / 2)
        for row, column in np.argwhere(differences < limits):
            first, second = sorted(positions[[start + row, neighbours[row, column]]].tolist())
            if first != second:
                pairs.add(Pair(float(differences[row, column]), first, second))
    return sorted(pairs)
