"""Turns image files and arrays into a network's input, just as its training images were prepared.

`Preprocessing` is the part of a model's card that says how: the size, the channels, the scale of
images with more than 8 bits, and each channel's mean and standard deviation.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fednas.data.arrays import ROUNDING, as_array, as_pixels
from fednas.data.augment import Augmentation, rescale
from fednas.data.files.decode import Unreadable, decode, frame_count, is_dicom, read_image, resized
from fednas.data.files.scale import Raw, to_eight_bits
from fednas.errors import FedNASError
from fednas.inference.card import Preprocessing

BATCH_SIZE = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """Prepares images for the one model whose preprocessing is `steps`."""

    steps: Preprocessing

    def batches(self, images: Any) -> Iterator[Tensor]:
        """Yield normalised batches, each images × channels × height × width.

        Args:
            images: A file, a list of files, or an array of images × channels × height × width.
        """
        normalise = Augmentation(mean=self.steps.mean, std=self.steps.std).normalise
        if _is_path(images):
            images = [images]
        are_files = isinstance(images, list | tuple) and all(map(_is_path, images))
        if not are_files:
            images = as_pixels(self._reduce_bit_depth(images), "The images")
            self._require_channels(images)
        prepare = self._read if are_files else self._resize
        for start in range(0, len(images), BATCH_SIZE):
            pixels = np.stack([prepare(image) for image in images[start : start + BATCH_SIZE]])
            yield normalise(rescale(torch.from_numpy(pixels), self.steps.size).contiguous())

    def batches_of_rows(self, pixels: np.ndarray, rows: np.ndarray) -> Iterator[Tensor]:
        """Yield normalised batches of some of a dataset's images.

        Args:
            pixels: All its images, as uint8. It may be a memory map larger than memory.
            rows: The indices of the images to take, in order.
        """
        for start in range(0, len(rows), BATCH_SIZE):
            images = np.asarray(pixels[rows[start : start + BATCH_SIZE]])
            yield from self.batches(self._convert_channels(images))

    def _convert_channels(self, images: np.ndarray) -> np.ndarray:
        """Convert uint8 images from colour to grey or back, if the model takes the other kind."""
        if images.shape[1] == 3 and self.steps.channels == 1:
            return np.stack(list(map(_to_grey, images)))
        if images.shape[1] == 1 and self.steps.channels == 3:
            return images.repeat(3, axis=1)
        return images

    def _reduce_bit_depth(self, images: Any) -> np.ndarray:
        """Scale an array of more than 8 bits to uint8, as the model's own images were scaled."""
        images = as_array(images, "The images")
        decoding = self.steps.file_decoding
        window = decoding.window or decoding.scale
        if not window or images.dtype == np.uint8 or images.dtype.kind not in "biuf":
            return images
        # On a scale this wide, floats from 0 to 1 can only mean what they mean to every model.
        may_be_fractions = images.dtype.kind == "f" and window[1] - window[0] >= 255
        if may_be_fractions and np.all((images > -ROUNDING) & (images < 1 + ROUNDING)):
            return images
        return to_eight_bits(Raw(images), decoding)[0]

    def _require_channels(self, pixels: np.ndarray) -> None:
        """Refuse an array of images whose second axis is not the model's number of channels."""
        if pixels.shape[1] != self.steps.channels:
            raise FedNASError(
                f"The model takes images × {self.steps.channels} × height × width, and these "
                f"images are {' × '.join(map(str, pixels.shape))}. For one image, give image[None]."
            )

    def _resize(self, pixels: np.ndarray) -> np.ndarray:
        """Bring one uint8 image (channels × height × width) to the size of the training data."""
        steps = self.steps
        if pixels.shape[1:] == steps.size:
            return pixels
        return resized(pixels, steps.stored or steps.size, steps.fit)

    def _read(self, path: str | os.PathLike[str]) -> np.ndarray:
        """Decode one file to uint8 (channels × height × width), at the training data's size."""
        steps = self.steps
        if steps.channels not in (1, 3):
            raise FedNASError(
                f"The model takes {steps.channels} channels, which no image file gives. "
                "Pass arrays to fednas.load_model(...).predict."
            )
        file = Path(path).expanduser()
        size = steps.stored or steps.size
        if steps.decoding > 3 and steps.frame is None and (frames := frame_count(file)) > 1:
            raise Unreadable(
                file,
                f"it has {frames:,} frames, and the model takes single images. Save one frame, or "
                "train with dataset.frame",
            )
        try:
            colour = decode(file, size, steps.bits, steps.file_decoding).pixels
        except Unreadable:
            if steps.decoding > 1 or not is_dicom(file):
                raise
            colour = read_image(file, size, steps.bits)  # decoding 1 knew no DICOM
        window = steps.window or steps.scale
        if window and np.ptp(colour) <= 1:
            log.warning("%s is blank on the model's scale, from %g to %g.", file, *window)
        return colour if steps.channels == 3 else _to_grey(colour)


def _to_grey(colour: np.ndarray) -> np.ndarray:
    """Convert one uint8 image from 3 × height × width to 1 × height × width."""
    return np.asarray(Image.fromarray(colour.transpose(1, 2, 0)).convert("L"))[None]


def _is_path(value: Any) -> bool:
    """Tell whether a value is text or a path, and so names a file."""
    return isinstance(value, str | os.PathLike)
