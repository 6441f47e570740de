"""A trained network, together with its class names and preprocessing."""

import os
from collections.abc import Iterable, Mapping
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fednas.errors import FedNASError
from fednas.evaluation.operating_point import OperatingPoint, decided
from fednas.evaluation.unfamiliar import MIN_IMAGES, MIN_PATIENTS, Detector, head_inputs
from fednas.inference.card import Card
from fednas.inference.inputs import Inputs
from fednas.models.adapters import merged
from fednas.models.levels import forced
from fednas.models.levels.termwise import Termwise
from fednas.on_device import without_tf32
from fednas.tensors import Layout, Port, Tensors

UNFAMILIAR = "unfamiliar"


class Outputs(NamedTuple):
    probabilities: np.ndarray  # images × classes, in float64 so that few round to 1
    unfamiliarity: np.ndarray | None  # above 1 for an unfamiliar image; None if it cannot tell

    @classmethod
    def of(cls, logits: np.ndarray | Tensor, unfamiliarity: Tensor | None) -> Self:
        probabilities = torch.as_tensor(logits).double().softmax(1).numpy()
        return cls(probabilities, None if unfamiliarity is None else unfamiliarity.numpy())

    @property
    def unfamiliar(self) -> np.ndarray | None:
        return None if self.unfamiliarity is None else self.unfamiliarity > 1


class Classifier:
    """Its methods take images as a file, a list of files, or one array of many images."""

    detector: Detector | None = None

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

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.card.preprocessing)

    @property
    def tells_unfamiliar(self) -> bool:
        return self.detector is not None

    def predict(self, images: Any, always: bool = False) -> list[str]:
        """Name each image's class, by the card's operating point if it has one.

        Args:
            always: Whether an unfamiliar image gets a class too, in place of "unfamiliar".
        """
        outputs = self.outputs(self.inputs.batches(images))
        names = np.array(self.classes, object)[self.decided(outputs.probabilities)]
        if outputs.unfamiliar is not None and not always:
            names[outputs.unfamiliar] = UNFAMILIAR
        return names.tolist()

    def probabilities(self, images: Any) -> np.ndarray:
        """A row for each image, and a column for each of `classes`."""
        return self.outputs(self.inputs.batches(images)).probabilities.astype(np.float32)

    def unfamiliarity(self, images: Any) -> np.ndarray | None:
        """Score each image: above 1, it is unfamiliar. Gives None if the model cannot tell."""
        return self.outputs(self.inputs.batches(images)).unfamiliarity

    def preprocess(self, images: Any) -> Tensor:
        """What `network` and the ONNX file take."""
        steps = self.card.preprocessing
        nothing = torch.empty(0, steps.channels, *steps.size)
        return torch.cat([nothing, *self.inputs.batches(images)])

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write model.json, model.safetensors and model.onnx."""
        from fednas.inference.export import write_export

        return write_export(self, Path(folder).expanduser())

    def outputs(self, batches: Iterable[Tensor]) -> Outputs:
        """Run batches that `inputs` has prepared."""
        logits, scores = [torch.empty(0, len(self.classes))], [torch.empty(0)]
        for batch_logits, *batch_scores in map(self._run, batches):
            logits.append(batch_logits)
            scores += batch_scores
        return Outputs.of(torch.cat(logits), torch.cat(scores) if self.tells_unfamiliar else None)

    def features(self, batches: Iterable[Tensor]) -> np.ndarray:
        """Give what the network's last layer takes in, as images × width."""
        with head_inputs(self.network) as features:
            self.outputs(batches)
        return torch.cat(features).cpu().numpy()

    def decided(self, probabilities: np.ndarray) -> np.ndarray:
        """Give the number of each image's predicted class."""
        return decided(probabilities, self.classes, self.card.operating_point)

    def at(self, point: OperatingPoint) -> Self:
        """Give the same model, deciding by that threshold."""
        model = copy(self)
        model.card = self.card.model_copy(update={"operating_point": point})
        return model

    def __repr__(self) -> str:
        card = self.card
        owner = "global" if card.client is None else f"client {card.client!r}"
        return f"<Classifier: {card.network.name}, {owner}, {len(self.classes)} classes>"

    def _run(self, images: Tensor) -> list[Tensor]:
        """Give the logits, and then any unfamiliarity."""
        images = images.to(next(self.network.parameters()).device)
        # As in the ONNX file. A few images are not worth compiling kernels for.
        with torch.no_grad(), without_tf32(), forced(Termwise):
            if self.detector is None:
                return [self.network(images).cpu()]
            with self.detector.attached_to(self.network):
                return [output.cpu() for output in self.network(images)]


def without_detector(card: Card) -> str:
    """Say that a model cannot tell unfamiliar images, and why."""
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
