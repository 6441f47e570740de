"""One image, from a file or an array, to uint8 channels × height × width."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fednas.errors import FedNASError


def read_image(path: Path, size: tuple[int, int]) -> np.ndarray:
    try:
        with Image.open(path) as image:
            return _fitted(image.convert("RGB"), size)
    except OSError as error:
        raise FedNASError(f"Cannot read the image {path}: {error}. Replace or remove it.") from None


def resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if pixels.shape[1:] == size:
        return pixels
    return np.concatenate([_fitted(Image.fromarray(plane), size) for plane in pixels])


def _fitted(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    height, width = size
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
