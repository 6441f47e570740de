"""A trained network, together with its class names and preprocessing."""

import logging
import os
from collections.abc import Iterator, Mapping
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
from fednas.inference.card import Card
from fednas.models.adapters import merged
from fednas.models.levels import forced
from fednas.models.levels.termwise import Termwise
from fednas.on_device import without_tf32
from fednas.tensors import Layout, Port, Tensors

BATCH_SIZE = 64

log = logging.getLogger(__name__)


class Classifier:
    """Its methods take images as a file, a list of files, or one array of many images."""

    def __init__(self, card: Card, weights: Mapping[str, Tensor], trust: bool = False) -> None:
        self.card, self.classes = card, card.classes
        self.network = card.build(trust).eval()
        live, weights = self.network.state_dict(), merged(weights)
        # A run may have trained more than predicts, such as an auxiliary head.
        used = {name: weights[name] for name in live if name in weights}
        if Layout.of(used) != Layout.of(live):
            raise FedNASError(
                f"The stored weights do not fit the network {card.network.name!r} as it is "
                "described. Restore the model's files, and any code of your own that it uses."
            )
        Port(live).load(Tensors.of(used))

    def predict(self, images: Any) -> list[str]:
        """The likeliest class of each image."""
        return [self.classes[index] for index in self.probabilities(images).argmax(1)]

    def probabilities(self, images: Any) -> np.ndarray:
        """A row for each image, and a column for each of `classes`."""
        logits = list(map(self._logits, self._batches(images)))
        return torch.cat(logits or [torch.empty(0, len(self.classes))]).softmax(1).numpy()

    def preprocess(self, images: Any) -> Tensor:
        """What `network` and the ONNX file take."""
        steps = self.card.preprocessing
        return torch.cat([torch.empty(0, steps.channels, *steps.size), *self._batches(images)])

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write model.json, model.safetensors and model.onnx."""
        from fednas.inference.export import write_export

        return write_export(self.card, self.network, Path(folder).expanduser())

    def __repr__(self) -> str:
        card = self.card
        owner = "global" if card.client is None else f"client {card.client!r}"
        return f"<Classifier: {card.network.name}, {owner}, {len(self.classes)} classes>"

    def _logits(self, images: Tensor) -> Tensor:
        device = next(self.network.parameters()).device
        # As in the ONNX file. A few images are not worth compiling kernels for.
        with torch.no_grad(), without_tf32(), forced(Termwise):
            return self.network(images.to(device)).cpu()

    def _batches(self, images: Any) -> Iterator[Tensor]:
        steps = self.card.preprocessing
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

    def _on_scale(self, images: Any) -> np.ndarray:
        """Arrays of more than 8 bits are scaled as the model's own images were."""
        images, decoding = as_array(images, "The images"), self.card.preprocessing.of_files
        window = decoding.window or decoding.scale
        if not window or images.dtype == np.uint8 or images.dtype.kind not in "biuf":
            return images
        # On a scale this wide, floats from 0 to 1 can only mean what they mean to every model.
        fractions = images.dtype.kind == "f" and window[1] - window[0] >= 255
        if fractions and np.all((images > -ROUNDING) & (images < 1 + ROUNDING)):
            return images
        return eight_bits(Raw(images), decoding)[0]

    def _checked(self, pixels: np.ndarray) -> np.ndarray:
        found, needed = pixels.shape[1], self.card.preprocessing.channels
        if found != needed:
            raise FedNASError(
                f"The model takes images × {needed} × height × width, and these images are "
                f"{' × '.join(map(str, pixels.shape))}. For one image, give image[None]."
            )
        return pixels

    def _fit(self, pixels: np.ndarray) -> np.ndarray:
        steps = self.card.preprocessing
        return (
            pixels
            if pixels.shape[1:] == steps.size
            else resized(pixels, steps.stored or steps.size, steps.fit)
        )

    def _read(self, path: str | os.PathLike[str]) -> np.ndarray:
        steps = self.card.preprocessing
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
        if steps.channels == 3:
            return colour
        return np.asarray(Image.fromarray(colour.transpose(1, 2, 0)).convert("L"))[None]


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)
