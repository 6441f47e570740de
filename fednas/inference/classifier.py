"""A trained network that classifies images, with its class names and its preprocessing.

The model's `Card` describes the network and that preprocessing. A pretrained model may also have a
`Detector`, which tells unfamiliar images: those that are unlike its training images.
"""

import os
from collections.abc import Iterable, Mapping
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fednas.errors import FedNASError
from fednas.evaluation.operating_point import OperatingPoint, predict_classes
from fednas.evaluation.unfamiliar import MIN_IMAGES, MIN_PATIENTS, Detector, capture_features
from fednas.inference.card import Card
from fednas.inference.inputs import Inputs
from fednas.models.adapters import merge_adapters
from fednas.models.levels import forced
from fednas.models.levels.termwise import Termwise
from fednas.on_device import without_tf32
from fednas.tensors import Layout, Port, Tensors

UNFAMILIAR = "unfamiliar"  # is predicted in place of a class


class Outputs(NamedTuple):
    """What a model gives for some images."""

    probabilities: np.ndarray  # images × classes, in float64 so that few round to 1
    unfamiliarity: np.ndarray | None  # above 1 for an unfamiliar image; None if it cannot tell

    @classmethod
    def of(cls, logits: np.ndarray | Tensor, unfamiliarity: Tensor | None) -> Self:
        """Make them from the logits (images × classes) and any score for each image."""
        probabilities = torch.as_tensor(logits).double().softmax(1).numpy()
        return cls(probabilities, None if unfamiliarity is None else unfamiliarity.numpy())

    @property
    def unfamiliar(self) -> np.ndarray | None:
        """Whether each image is unfamiliar, or None if the model cannot tell."""
        return None if self.unfamiliarity is None else self.unfamiliarity > 1


class Classifier:
    """A model that is ready to predict, as `fednas.load_model` returns it.

    An argument named `images` is a file, a list of files, or an array of images × channels ×
    height × width, either as uint8 or as floats from 0 to 1.
    """

    detector: Detector | None = None

    def __init__(self, card: Card, weights: Mapping[str, Tensor], trust: bool = False) -> None:
        """Build the network that `card` describes, and load its weights.

        Args:
            weights: The network's `state_dict`. Any LoRA adapters in it are merged.
            trust: Whether the card may name Python code that is not part of FedNAS.
        """
        self.card = card
        self.classes = card.classes
        self.network = card.build(trust).eval()
        state = self.network.state_dict()
        weights = merge_adapters(weights)
        # A run may have trained more than predicts, such as an auxiliary head.
        used = {name: weights[name] for name in state if name in weights}
        if Layout.of(used) != Layout.of(state):
            raise FedNASError(
                f"The stored weights do not fit the network {card.network.name!r} as it is "
                "described. Restore the model's files, and any code of your own that it uses."
            )
        Port(state).load(Tensors.of(used))

    @property
    def inputs(self) -> Inputs:
        """What turns files and arrays into normalised batches for this network."""
        return Inputs(self.card.preprocessing)

    @property
    def tells_unfamiliar(self) -> bool:
        """Whether the model scores how unfamiliar each image is."""
        return self.detector is not None

    def predict(self, images: Any, always: bool = False) -> list[str]:
        """Return the name of each image's predicted class, under any threshold in the card.

        Args:
            images: A file, a list of files, or an array of images.
            always: Whether an unfamiliar image gets a class too, in place of "unfamiliar".
        """
        outputs = self.run(self.inputs.batches(images))
        names = np.array(self.classes, object)[self.decide(outputs.probabilities)]
        if outputs.unfamiliar is not None and not always:
            names[outputs.unfamiliar] = UNFAMILIAR
        return names.tolist()

    def probabilities(self, images: Any) -> np.ndarray:
        """Return the probabilities of some files or of an array, as images × `classes`."""
        return self.run(self.inputs.batches(images)).probabilities.astype(np.float32)

    def unfamiliarity(self, images: Any) -> np.ndarray | None:
        """Score each file or image: above 1, it is unfamiliar. None if the model cannot tell."""
        return self.run(self.inputs.batches(images)).unfamiliarity

    def preprocess(self, images: Any) -> Tensor:
        """Turn files or an array into the normalised batch that `network` and model.onnx take."""
        steps = self.card.preprocessing
        no_images = torch.empty(0, steps.channels, *steps.size)
        return torch.cat([no_images, *self.inputs.batches(images)])

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write model.json, model.safetensors and model.onnx into `folder`, and return its path."""
        from fednas.inference.export import write_export  # which imports this module

        return write_export(self, Path(folder).expanduser())

    def run(self, batches: Iterable[Tensor]) -> Outputs:
        """Run the model on normalised batches of images, as `inputs` prepares them."""
        logits = [torch.empty(0, len(self.classes))]
        scores = [torch.empty(0)]
        for batch_logits, *batch_scores in map(self._forward, batches):
            logits.append(batch_logits)
            scores += batch_scores
        return Outputs.of(torch.cat(logits), torch.cat(scores) if self.tells_unfamiliar else None)

    def compute_features(self, batches: Iterable[Tensor]) -> np.ndarray:
        """Return what the last layer takes in for those normalised batches, as images × width."""
        with capture_features(self.network) as features:
            self.run(batches)
        return torch.cat(features).cpu().numpy()

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Turn probabilities (images × classes) into class indices, under any threshold."""
        return predict_classes(probabilities, self.classes, self.card.operating_point)

    def with_threshold(self, point: OperatingPoint) -> Self:
        """Return a copy of the model that decides by the threshold `point` on one class."""
        model = copy(self)
        model.card = self.card.model_copy(update={"operating_point": point})
        return model

    def __repr__(self) -> str:
        card = self.card
        owner = "global" if card.client is None else f"client {card.client!r}"
        return f"<Classifier: {card.network.name}, {owner}, {len(self.classes)} classes>"

    def _forward(self, images: Tensor) -> list[Tensor]:
        """Return one normalised batch's logits, and then its unfamiliarity if that is known."""
        images = images.to(next(self.network.parameters()).device)
        # Plain modules, as in the ONNX file. A few images are not worth compiling kernels for.
        with torch.no_grad(), without_tf32(), forced(Termwise):
            if self.detector is None:
                return [self.network(images).cpu()]
            with self.detector.attached_to(self.network):
                return [output.cpu() for output in self.network(images)]


def explain_missing_detector(card: Card) -> str:
    """Return two sentences: that the card's model cannot tell unfamiliar images, and why."""
    if card.private:
        reason = "Its ε would not cover what that takes."
    elif not card.network.pretrained:
        reason = "That takes pretrained weights, as experiment=sites has."
    else:
        reason = (
            f"That takes {MIN_IMAGES} training images of {MIN_PATIENTS} patients at its site, and "
            "a run of FedNAS 0.4 or later."
        )
    return f"This model cannot tell unfamiliar images, and gives any image a class. {reason}"
