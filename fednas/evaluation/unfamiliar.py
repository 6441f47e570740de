"""Tells images that are unlike those which a model was trained on.

Familiar images' features lie near the leading principal directions of the training features, so
the score is the distance from those. Where a site's images are varied, noise and blanks may lie
nearer to their mean than they do themselves. Those are told by their lack of any layout.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.heads import last_linear

MIN_IMAGES, MIN_PATIENTS = 100, 50  # for training. Fewer give a loose threshold
MAX_IMAGES = 512  # of a split, that a detector is fitted on
# Training images lie nearer to the directions than new ones, and the more so the fewer they are.
MAX_DIRECTIONS, PATIENTS_PER_DIRECTION = 16, 25
# A patient's leverage on the directions is about 1 / 25, and 1 if one of them is theirs.
MAX_LEVERAGE = 1 / 3
FOLDS = 5
FALSE_ALARMS = 0.005  # the share of familiar images that is expected beyond a threshold
LAYOUT_GRID, LAYOUT_MARGIN = 4, 0.5
FLAT = 1e-3  # a variance of normalised pixels that is no more than a sensor's noise
GRAPH_BYTES = 6000  # of its operations in an ONNX file


class Described(NamedTuple):
    """What a detector takes from some images."""

    features: np.ndarray  # images × width: what the network's last layer takes in
    layouts: np.ndarray  # from `layout_of`


@dataclass(frozen=True)
class Detector:
    mean: Tensor  # width
    directions: Tensor  # width × directions, orthonormal
    max_distance: Tensor  # a scalar, as is the next
    min_layout: Tensor

    @classmethod
    def fitted(cls, train: Described, patients: np.ndarray, val: Described) -> Self:
        """Fit the directions to training images, and the thresholds to images held out of that.

        Args:
            patients: A number from 0 for each training image, equal for one patient's.
        """
        features, val_features = (_unit(torch.tensor(x.features)).double() for x in (train, val))
        count = min(MAX_DIRECTIONS, (patients.max() + 1) // PATIENTS_PER_DIRECTION)
        mean, directions = _subspace(features, patients, count)
        held_out = []
        for fold in range(FOLDS):
            others = patients % FOLDS != fold
            subspace = _subspace(features[others], patients[others], count)
            held_out.append(_distances(features[~others], *subspace))
        of_val = _distances(val_features, mean, directions)
        max_distance = _upper_end(torch.cat([*held_out, of_val]))
        layouts = torch.tensor(np.concatenate([train.layouts, val.layouts]))
        min_layout = -LAYOUT_MARGIN * _upper_end(-layouts)
        tensors = mean, directions, max_distance.clamp(min=1e-6), min_layout
        return cls(*(tensor.float().contiguous() for tensor in tensors))

    def unfamiliarity(self, features: Tensor, layouts: Tensor) -> Tensor:
        """Score each image. Above 1, it is unfamiliar."""
        distances = _distances(_unit(features), self.mean, self.directions)
        return torch.maximum(distances / self.max_distance, self.min_layout / (layouts + 1e-9))

    @contextmanager
    def attached_to(self, network: nn.Module) -> Iterator[None]:
        """Inside, the network gives each image's unfamiliarity after its logits."""

        def add_score(_: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> tuple[Tensor, Tensor]:
            return logits, self.unfamiliarity(features.pop().cpu(), layout_of(inputs[0].cpu()))

        with head_inputs(network) as features, network.register_forward_hook(add_score):
            yield


def has_enough(patients: np.ndarray) -> bool:
    """Tell whether training images with these patients' numbers are enough for a detector."""
    return len(patients) >= MIN_IMAGES and patients.max() + 1 >= MIN_PATIENTS


def onnx_bytes(width: int) -> int:
    """Give the most that a detector adds to the ONNX file of a network with that many features."""
    return 4 * width * (1 + MAX_DIRECTIONS) + GRAPH_BYTES


def layout_of(images: Tensor) -> Tensor:
    """Give the share of each normalised image's variance that lies between its 4 × 4 regions."""
    grey = images.mean(1, keepdim=True)
    grey = grey - grey.mean((2, 3), keepdim=True)
    regions = F.avg_pool2d(grey, [int(side) // LAYOUT_GRID for side in images.shape[2:]])
    return regions.square().mean((1, 2, 3)) / (grey.square().mean((1, 2, 3)) + FLAT)


@contextmanager
def head_inputs(network: nn.Module) -> Iterator[list[Tensor]]:
    """Gather what the network's last layer takes in, as images × width for each call."""
    batches: list[Tensor] = []
    _, layer = last_linear(network)
    with layer.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].flatten(1))):
        yield batches


def _unit(features: Tensor) -> Tensor:
    return features / (features.square().mean(1, keepdim=True) + 1e-20).sqrt()


def _distances(features: Tensor, mean: Tensor, directions: Tensor) -> Tensor:
    centred = features - mean
    return centred.square().sum(1) - (centred @ directions).square().sum(1)


def _subspace(features: Tensor, patients: np.ndarray, count: int) -> tuple[Tensor, Tensor]:
    """Give the mean and the leading directions, without any patient whom they would show."""
    mean = features.mean(0)
    centred = features - mean
    variances, by_image = torch.linalg.eigh(centred @ centred.T)
    leading = (variances > 1e-6) & (torch.arange(len(variances)) >= len(variances) - count)
    variances, by_image = variances[leading], by_image[:, leading]

    sums = np.zeros((patients.max() + 1, len(variances)))
    np.add.at(sums, patients, by_image.numpy())
    leverages = np.square(sums).sum(1)[patients] / np.bincount(patients)[patients]
    kept = leverages <= MAX_LEVERAGE
    if kept.all():
        return mean, centred.T @ (by_image / variances.sqrt())
    if not kept.any():
        return _subspace(features, patients, 0)
    return _subspace(features[kept], patients[kept], round(count * kept.mean()))


def _upper_end(scores: Tensor) -> Tensor:
    """Give the score that a new one exceeds with a chance of `FALSE_ALARMS`, or the largest."""
    place = max(1, math.floor(FALSE_ALARMS * (len(scores) + 1)))
    return scores.topk(place).values[-1]
