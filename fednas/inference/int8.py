"""A model with int8 weights: how it is made and measured, and how it predicts."""

import json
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
from fednas.models.onnx_file import INPUT, with_card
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
            fits = self._run(torch.zeros(1, steps.channels, *steps.size))[0].shape
        except Exception:  # ONNX Runtime's errors have no common base
            fits = None
        if fits != (1, len(self.classes)):
            raise FedNASError(f"{export.ONNX} is not the network of its card. Export it again.")

    @classmethod
    def of_graph(cls, card: Card, graph: onnx.ModelProto) -> Self:
        content = graph.SerializeToString()
        for _ in range(3):  # the file holds its card, and so its own size
            card = card.model_copy(update={"megabytes": len(content) / 1e6})
            content = with_card(graph, json.dumps(card.stored()))
        return cls(card, content)

    @property
    def tells_unfamiliar(self) -> bool:
        return len(self._session.get_outputs()) > 1

    def at(self, point: OperatingPoint) -> Self:
        return self.of_graph(super().at(point).card, onnx.load_from_string(self._content))

    def export(self, folder: str | os.PathLike[str]) -> Path:
        return export.write_files(
            self.card, {export.ONNX: self._content}, Path(folder).expanduser()
        )

    def _run(self, images: Tensor) -> list[Tensor]:
        return list(map(torch.from_numpy, self._session.run(None, {INPUT: images.numpy()})))


def as_int8(model: Classifier, own: SiteImages) -> Int8Classifier:
    """Quantise a model on its training images, and note the result's test accuracy in its card."""
    card, steps, rng = (
        export.card_to_share(model),
        model.card.preprocessing,
        stream(0, "calibration"),
    )
    if card.private:  # its ε covers no further use of any image
        images = rng.integers(
            256, size=(CALIBRATION_IMAGES, steps.channels, *steps.size), dtype="u1"
        )
    else:
        rows = own.train.rows if len(own.train) else own.test.rows
        images = own.images.pixels.open()[rng.permutation(rows)[:CALIBRATION_IMAGES]]
    graph = quantised(export.graph_of(model), model.preprocess(images).numpy())
    content = graph.SerializeToString()
    facts: dict[str, Any] = {"int8": True, "latency_ms": latency_ms(content)}
    if not card.private:
        facts["test_accuracy"] = accuracy_on_test(Int8Classifier(card, content), own)
    return Int8Classifier.of_graph(card.model_copy(update=facts), graph)


def accuracy_on_test(model: Classifier, own: SiteImages) -> float:
    outputs = model.outputs(model.inputs.batches_of_rows(own.images.pixels.open(), own.test.rows))
    return float(np.mean(outputs.probabilities.argmax(1) == own.test.labels))
