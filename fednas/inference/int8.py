"""Makes, measures and runs a model whose weights are stored as int8, in an ONNX file.

A model's `Card` describes it. `SiteImages` are the training, validation and test images that
belong to a model.
"""

import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import torch
from torch import Tensor

from fednas.errors import FedNASError
from fednas.evaluation.operating_point import OperatingPoint
from fednas.inference import export
from fednas.inference.card import Card
from fednas.inference.classifier import Classifier
from fednas.inference.site_images import SiteImages
from fednas.models.onnx_file import INPUT
from fednas.models.onnx_runtime import latency_ms, session
from fednas.models.quantising import quantise
from fednas.seeding import stream

CALIBRATION_IMAGES = 128


class Int8Classifier(Classifier):
    """A classifier that runs an ONNX file in ONNX Runtime, and has no torch `network`."""

    def __init__(self, card: Card, onnx_file: bytes) -> None:
        """Load the content of an ONNX file, and check that it is the network that `card` names."""
        self.card = card
        self.classes = card.classes
        self._onnx_file = onnx_file
        steps = card.preprocessing
        try:
            self._session = session(onnx_file, torch.get_num_threads())
            logits_shape = self._forward(torch.zeros(1, steps.channels, *steps.size))[0].shape
        except Exception:  # ONNX Runtime's errors have no common base
            logits_shape = None
        if logits_shape != (1, len(self.classes)):
            raise FedNASError(f"{export.ONNX} is not the network of its card. Export it again.")

    @property
    def tells_unfamiliar(self) -> bool:
        """Whether the graph has a second output, which scores how unfamiliar each image is."""
        return len(self._session.get_outputs()) > 1

    def with_threshold(self, point: OperatingPoint) -> Self:
        """Return a copy that decides by the threshold `point`, which its file's card has too."""
        card = super().with_threshold(point).card
        graph = onnx.load_from_string(self._onnx_file)
        return type(self)(*export.embed_card_with_size(card, graph))

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write model.json and model.onnx into `folder`, and return its path."""
        files = {export.ONNX: self._onnx_file}
        return export.write_files(self.card, files, Path(folder).expanduser())

    def _forward(self, images: Tensor) -> list[Tensor]:
        """Run the graph on one normalised batch. Returns the logits, and any unfamiliarity."""
        return list(map(torch.from_numpy, self._session.run(None, {INPUT: images.numpy()})))


def quantise_model(model: Classifier, site_images: SiteImages) -> Int8Classifier:
    """Quantise a float model on its training images, and note the test accuracy in the new card."""
    card = export.shareable_card(model)
    calibration = model.preprocess(_calibration_images(card, site_images))
    graph = quantise(export.build_graph(model), calibration.numpy())
    onnx_file = graph.SerializeToString()
    changes: dict[str, Any] = {"int8": True, "latency_ms": latency_ms(onnx_file)}
    if not card.private:
        changes["test_accuracy"] = measure_accuracy(Int8Classifier(card, onnx_file), site_images)
    return Int8Classifier(*export.embed_card_with_size(card.model_copy(update=changes), graph))


def measure_accuracy(model: Classifier, site_images: SiteImages) -> float:
    """Return the share of the test images whose likeliest class, by `model`, is the true one."""
    test = site_images.test
    outputs = model.run(model.inputs.batches_of_rows(site_images.images.pixels.open(), test.rows))
    return float(np.mean(outputs.probabilities.argmax(1) == test.labels))


def _calibration_images(card: Card, site_images: SiteImages) -> np.ndarray:
    """Draw the uint8 images that the quantisation is calibrated on.

    They are training images, or test images at a site that has no others. A differentially private
    model gets noise instead, since its ε covers no further use of any image.
    """
    rng = stream(0, "calibration")
    if card.private:
        shape = CALIBRATION_IMAGES, card.preprocessing.channels, *card.preprocessing.size
        return rng.integers(256, size=shape, dtype=np.uint8)
    shard = site_images.train if len(site_images.train) else site_images.test
    return site_images.images.pixels.open()[rng.permutation(shard.rows)[:CALIBRATION_IMAGES]]
