"""From files and arrays to what a model's network takes, as its own images were prepared."""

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
from fednas.data.augment import Augmentation, rescaled
from fednas.data.files.decode import Unreadable, decode, frame_count, is_dicom, read_image, resized
from fednas.data.files.scale import Raw, eight_bits
from fednas.errors import FedNASError
from fednas.inference.card import Preprocessing

BATCH_SIZE = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    steps: Preprocessing

    def batches(self, images: Any) -> Iterator[Tensor]:
        """Normalise a file, a list of files, or an array of images × channels × height × width."""
        steps = self.steps
        normalise = Augmentation(mean=steps.mean, std=steps.std).normalise
        if _is_path(images):
            images = [images]
        are_files = isinstance(images, list | tuple) and all(map(_is_path, images))
        fitted = self._read if are_files else self._fit
        if not are_files:
            images = self._checked(as_pixels(self._on_scale(images), "The images"))
        for start in range(0, len(images), BATCH_SIZE):
            pixels = np.stack([fitted(image) for image in images[start : start + BATCH_SIZE]])
            yield normalise(rescaled(torch.from_numpy(pixels), steps.size).contiguous())

    def batches_of_rows(self, pixels: np.ndarray, rows: np.ndarray) -> Iterator[Tensor]:
        """Normalise those rows of a dataset's pixel file, which may be larger than memory."""
        for start in range(0, len(rows), BATCH_SIZE):
            images = np.asarray(pixels[rows[start : start + BATCH_SIZE]])
            yield from self.batches(self._with_its_channels(images))

    def _with_its_channels(self, images: np.ndarray) -> np.ndarray:
        """Files are read in colour, and arrays may be grey, whatever the model takes."""
        channels = images.shape[1], self.steps.channels
        if channels == (3, 1):
            return np.stack(list(map(_grey, images)))
        return images.repeat(3, axis=1) if channels == (1, 3) else images

    def _on_scale(self, images: Any) -> np.ndarray:
        """Arrays of more than 8 bits are scaled as the model's own images were."""
        images, decoding = as_array(images, "The images"), self.steps.of_files
        window = decoding.window or decoding.scale
        if not window or images.dtype == np.uint8 or images.dtype.kind not in "biuf":
            return images
        # On a scale this wide, floats from 0 to 1 can only mean what they mean to every model.
        fractions = images.dtype.kind == "f" and window[1] - window[0] >= 255
        if fractions and np.all((images > -ROUNDING) & (images < 1 + ROUNDING)):
            return images
        return eight_bits(Raw(images), decoding)[0]

    def _checked(self, pixels: np.ndarray) -> np.ndarray:
        found, needed = pixels.shape[1], self.steps.channels
        if found != needed:
            raise FedNASError(
                f"The model takes images × {needed} × height × width, and these images are "
                f"{' × '.join(map(str, pixels.shape))}. For one image, give image[None]."
            )
        return pixels

    def _fit(self, pixels: np.ndarray) -> np.ndarray:
        steps = self.steps
        return (
            pixels
            if pixels.shape[1:] == steps.size
            else resized(pixels, steps.stored or steps.size, steps.fit)
        )

    def _read(self, path: str | os.PathLike[str]) -> np.ndarray:
        steps = self.steps
        if steps.channels not in (1, 3):
            raise FedNASError(
                f"The model takes {steps.channels} channels, which no image file gives. "
                "Pass arrays to fednas.load_model(...).predict."
            )
        file, size = Path(path).expanduser(), steps.stored or steps.size
        if steps.decoding > 3 and steps.frame is None and (frames := frame_count(file)) > 1:
            raise Unreadable(
                file,
                f"it has {frames:,} frames, and the model takes single images. Save one frame, or "
                "train with dataset.frame",
            )
        try:
            colour = decode(file, size, steps.bits, steps.of_files).pixels
        except Unreadable:
            if steps.decoding > 1 or not is_dicom(file):
                raise
            colour = read_image(file, size, steps.bits)  # decoding 1 knew no DICOM
        if (window := steps.window or steps.scale) and np.ptp(colour) <= 1:
            log.warning("%s is blank on the model's scale, from %g to %g.", file, *window)
        return colour if steps.channels == 3 else _grey(colour)


def _grey(colour: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(colour.transpose(1, 2, 0)).convert("L"))[None]


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)
