"""A model with int8 weights: how it is made and measured, and how it predicts."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fednas.data.images import Shard
from fednas.data.splits import Client
from fednas.errors import FedNASError
from fednas.inference import export
from fednas.inference.card import Card
from fednas.inference.classifier import BATCH_SIZE, Classifier
from fednas.models.onnx_file import INPUT, to_onnx, with_card
from fednas.models.onnx_runtime import latency_ms, session
from fednas.models.quantising import quantised
from fednas.seeding import stream

CALIBRATION_IMAGES = 128


class Int8Classifier(Classifier):
    """It has an ONNX file, and no `network`."""

    def __init__(self, card: Card, content: bytes) -> None:
        self.card, self.classes, self._content = card, card.classes, content
        steps = card.preprocessing
        try:
            self._session = session(content, torch.get_num_threads())
            fits = self._logits(torch.zeros(1, steps.channels, *steps.size)).shape
        except Exception:  # ONNX Runtime's errors have no common base
            fits = None
        if fits != (1, len(self.classes)):
            raise FedNASError(f"{export.ONNX} is not the network of its card. Export it again.")

    def export(self, folder: str | os.PathLike[str]) -> Path:
        return export.write_files(
            self.card, {export.ONNX: self._content}, Path(folder).expanduser()
        )

    def _logits(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self._session.run(None, {INPUT: images.numpy()})[0])


def as_int8(
    model: Classifier, pixels: np.ndarray, clients: Sequence[Client], test: Shard
) -> tuple[Int8Classifier, float]:
    """Calibrated on those clients' training images. With the float model's accuracy on `test`."""
    steps, rows = model.card.preprocessing, np.concatenate([each.train.rows for each in clients])
    rows = stream(0, "calibration").permutation(rows)[:CALIBRATION_IMAGES]
    graph = to_onnx(model.network, steps.channels, steps.size)
    graph = quantised(graph, model.preprocess(pixels[rows]).numpy())
    content = graph.SerializeToString()
    facts: dict[str, Any] = {"int8": True, "latency_ms": latency_ms(content)}
    facts["test_accuracy"] = _accuracy(Int8Classifier(model.card, content), pixels, test)
    for _ in range(3):  # the file holds its card, and so its own size
        card = model.card.model_copy(update=facts | {"megabytes": len(content) / 1e6})
        content = with_card(graph, json.dumps(card.stored()))
    return Int8Classifier(card, content), _accuracy(model, pixels, test)


def _accuracy(model: Classifier, pixels: np.ndarray, test: Shard) -> float:
    parts = (test.rows[at : at + BATCH_SIZE] for at in range(0, len(test), BATCH_SIZE))
    named = np.concatenate([model.probabilities(pixels[rows]).argmax(1) for rows in parts])
    return float(np.mean(named == test.labels))
