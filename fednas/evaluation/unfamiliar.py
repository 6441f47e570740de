"""Detects unfamiliar images: those that are unlike the images which a model was trained on.

A "feature" vector is what the network's last layer takes in. Familiar images' features lie near
the leading principal directions of the training features, so one score is the distance from those.
Where a site's images are varied, noise and blanks may lie nearer to their mean than they do
themselves. So a second score, the "layout", asks whether an image has any coarse structure at all.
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

# Of the training set. Fewer give a loose threshold, and directions that give the images away.
MIN_IMAGES = 100
MIN_PATIENTS = 50
MAX_IMAGES = 512  # of a split, that a detector is fitted on
# Training images lie nearer to the directions than new ones, and the more so the fewer they are.
MAX_DIRECTIONS = 16
PATIENTS_PER_DIRECTION = 25
# A patient's leverage on the directions is about 1 / 25, and 1 if one of them is theirs.
MAX_LEVERAGE = 1 / 3
FOLDS = 5
FALSE_ALARMS = 0.005  # the share of familiar images that is expected beyond a threshold
LAYOUT_GRID = 4  # regions along each side of an image
LAYOUT_MARGIN = 0.5  # an image is unfamiliar below this share of the lowest familiar layouts
FLAT = 1e-3  # a variance of normalised pixels that is no more than a sensor's noise
GRAPH_BYTES = 6000  # of a detector's operations in an ONNX file


class Descriptors(NamedTuple):
    """What a detector takes from some images."""

    features: np.ndarray  # images × width
    layouts: np.ndarray  # a number for each image, from `measure_layouts`


@dataclass(frozen=True)
class Detector:
    """The subspace in which a site's features lie, and the two thresholds of a familiar image."""

    mean: Tensor  # width
    directions: Tensor  # width × directions, orthonormal
    max_distance: Tensor  # a scalar: the largest familiar squared distance from the subspace
    min_layout: Tensor  # a scalar: the lowest familiar layout

    @classmethod
    def fit(cls, train: Descriptors, patients: np.ndarray, val: Descriptors) -> Self:
        """Fit the subspace to training images, and the thresholds to images held out of that.

        Args:
            train: Of the training images, which also count towards the thresholds, fold by fold.
            patients: A number from 0 for each training image, equal for one patient's.
            val: Of the validation images.
        """
        features = _normalise(torch.tensor(train.features)).double()
        val_features = _normalise(torch.tensor(val.features)).double()
        rank = min(MAX_DIRECTIONS, (patients.max() + 1) // PATIENTS_PER_DIRECTION)
        mean, directions = _fit_subspace(features, patients, rank)

        held_out_distances = [_squared_distances(val_features, mean, directions)]
        for fold in range(FOLDS):
            in_fold = patients % FOLDS == fold
            subspace = _fit_subspace(features[~in_fold], patients[~in_fold], rank)
            held_out_distances.append(_squared_distances(features[in_fold], *subspace))
        max_distance = _upper_threshold(torch.cat(held_out_distances)).clamp(min=1e-6)
        layouts = torch.tensor(np.concatenate([train.layouts, val.layouts]))
        min_layout = -LAYOUT_MARGIN * _upper_threshold(-layouts)
        tensors = mean, directions, max_distance, min_layout
        return cls(*(tensor.float().contiguous() for tensor in tensors))

    def unfamiliarity(self, features: Tensor, layouts: Tensor) -> Tensor:
        """Score images by their features (images × width) and layouts. Above 1 is unfamiliar."""
        distances = _squared_distances(_normalise(features), self.mean, self.directions)
        return torch.maximum(distances / self.max_distance, self.min_layout / (layouts + 1e-9))

    def fits(self, network: nn.Module) -> bool:
        """Tell whether these tensors have the shapes of a detector for that network's features."""
        _, last_layer = last_linear(network)
        width = last_layer.weight.shape[1]
        has_scalars = self.max_distance.ndim == self.min_layout.ndim == 0
        return has_scalars and self.mean.shape == self.directions.shape[:-1] == (width,)

    @contextmanager
    def attached_to(self, network: nn.Module) -> Iterator[None]:
        """Make the network return each image's unfamiliarity after its logits, inside the block."""

        def add_score(_: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> tuple[Tensor, Tensor]:
            """As a forward hook, return the logits with the scores of the images in `inputs`."""
            layouts = measure_layouts(inputs[0].cpu())
            return logits, self.unfamiliarity(features.pop().cpu(), layouts)

        with capture_features(network) as features, network.register_forward_hook(add_score):
            yield


def has_enough_images(patients: np.ndarray) -> bool:
    """Tell whether a detector can be fitted, given a patient's number for each training image."""
    return len(patients) >= MIN_IMAGES and patients.max() + 1 >= MIN_PATIENTS


def max_onnx_bytes(width: int) -> int:
    """Bound the bytes that a detector adds to the ONNX file of a network with `width` features."""
    return 4 * width * (1 + MAX_DIRECTIONS) + GRAPH_BYTES


def measure_layouts(images: Tensor) -> Tensor:
    """Return the share of each image's variance that lies between its 4 × 4 regions.

    Args:
        images: Images × channels × height × width, normalised as the network takes them.
    """
    grey = images.mean(1, keepdim=True)
    grey = grey - grey.mean((2, 3), keepdim=True)
    regions = F.avg_pool2d(grey, [int(side) // LAYOUT_GRID for side in images.shape[2:]])
    return regions.square().mean((1, 2, 3)) / (grey.square().mean((1, 2, 3)) + FLAT)


@contextmanager
def capture_features(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gets the features, as images × width, of each call of the network."""
    batches: list[Tensor] = []
    _, layer = last_linear(network)
    with layer.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].flatten(1))):
        yield batches


def _normalise(features: Tensor) -> Tensor:
    """Scale each image's row of features to a mean square of 1."""
    return features / (features.square().mean(1, keepdim=True) + 1e-20).sqrt()


def _squared_distances(features: Tensor, mean: Tensor, directions: Tensor) -> Tensor:
    """Return each row's squared distance from the subspace through `mean` along `directions`."""
    centred = features - mean
    return centred.square().sum(1) - (centred @ directions).square().sum(1)


def _fit_subspace(features: Tensor, patients: np.ndarray, rank: int) -> tuple[Tensor, Tensor]:
    """Return the features' mean (width) and leading principal directions (width × directions).

    A patient who would have a direction almost to themselves is left out, as it would show them.

    Args:
        features: Images × width.
        patients: A number from 0 for each image, equal for one patient's.
        rank: The largest number of directions to return.
    """
    mean = features.mean(0)
    centred = features - mean
    variances, loadings = torch.linalg.eigh(centred @ centred.T)  # by rising variance
    is_leading = (variances > 1e-6) & (torch.arange(len(variances)) >= len(variances) - rank)
    variances = variances[is_leading]
    loadings = loadings[:, is_leading]  # images × directions

    patient_loadings = np.zeros((patients.max() + 1, len(variances)))
    np.add.at(patient_loadings, patients, loadings.numpy())
    leverages = np.square(patient_loadings).sum(1)[patients] / np.bincount(patients)[patients]
    kept = leverages <= MAX_LEVERAGE
    if kept.all():
        return mean, centred.T @ (loadings / variances.sqrt())
    if not kept.any():
        return _fit_subspace(features, patients, 0)
    return _fit_subspace(features[kept], patients[kept], round(rank * kept.mean()))


def _upper_threshold(scores: Tensor) -> Tensor:
    """Return the score that a new one exceeds with probability `FALSE_ALARMS`, or the largest."""
    rank = max(1, math.floor(FALSE_ALARMS * (len(scores) + 1)))
    return scores.topk(rank).values[-1]
