"""Checks images and labels that a caller holds in memory, and converts them to standard arrays.

Each function takes a `description` of its input, such as "The images of client 'a'", with which its
error messages begin.
"""

from typing import Any

import numpy as np
import torch

from fednas.data.labels.combinations import ONE_LABEL_ADVICE
from fednas.errors import FedNASError

MIN_SIDE = 8
ROUNDING = 0.5 / 255  # resizing may leave a float this far outside 0 to 1


def as_array(values: Any, description: str) -> np.ndarray:
    """Convert a torch tensor on any device, or anything array-like, to a NumPy array."""
    try:
        if isinstance(values, torch.Tensor):
            if values.dtype == torch.bfloat16:  # NumPy has no such type
                values = values.float()
            return values.numpy(force=True)
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FedNASError(
            f"{description} do not form one array ({error}). Stack them first."
        ) from None


def as_pixels(values: Any, description: str) -> np.ndarray:
    """Check a stack of images, and convert it to uint8 of images × channels × height × width.

    Args:
        values: An array or tensor of that shape, or of images × height × width for grey images. It
            holds uint8, or floats from 0 to 1.
        description: Names the images in an error message.
    """
    images = as_array(values, description)
    shape = images.shape
    if images.ndim not in (3, 4):
        raise FedNASError(
            f"{description} have shape {shape}. Give images × channels × height × width, "
            "or images × height × width for grey ones."
        )
    if min(shape[-2:]) < MIN_SIDE or 0 in shape[1:]:
        fix = "Move the channels to the second axis: torch.as_tensor(images).movedim(-1, -3)."
        raise FedNASError(
            f"{description} have shape {shape}, and need a height and a width, the last two axes, "
            f"of {MIN_SIDE} or more. {fix if shape[-1] <= 4 else 'Enlarge them.'}"
        )
    if images.ndim == 3:
        images = images[:, None]
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind != "f":
        raise FedNASError(
            f"{description} are {images.dtype}. Give uint8 from 0 to 255, or floats from 0 to 1."
        )
    _check_range(images, description)
    pixels = np.empty(images.shape, np.uint8)
    for index, image in enumerate(images):  # one by one: a second float copy may not fit
        pixels[index] = np.rint(image.astype(np.float32).clip(0, 1) * 255)
    return pixels


def as_labels(values: Any, description: str) -> np.ndarray:
    """Check the images' labels, and convert them to a vector of int64 class numbers or of names.

    Args:
        values: One label for each image, in a list, array or tensor. One-hot rows are refused.
        description: Names the labels in an error message.
    """
    if isinstance(values, list):
        row_lengths = {len(row) for row in values if isinstance(row, list)}
        if len(row_lengths) > 1:  # ragged, so it only fits an array of objects
            values = np.fromiter(values, dtype=object, count=len(values))
    labels = as_single_labels(values, description)
    if as_array(values, description).shape[1:] not in ((), (1,)):
        raise FedNASError(
            f"{description} are one-hot. Give labels.argmax(1), and any names as classes=."
        )
    if labels.dtype.kind == "O":  # as a column of a pandas table is
        if len({isinstance(label, str) for label in labels}) > 1:
            raise FedNASError(
                f"{description} mix names with other values. Give every image a name."
            )
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "U":
        return labels
    if labels.dtype.kind not in "biuf":
        raise FedNASError(f"{description} are {labels.dtype}. Give whole numbers, or names as str.")
    numbers = labels.astype(np.float64)
    is_valid = (numbers >= 0) & (numbers < 2**53) & (numbers == np.round(numbers))
    if not is_valid.all():
        raise FedNASError(
            f"{description} include {labels[~is_valid][0]}. Give whole numbers from 0, or names."
        )
    return labels.astype(np.int64)


def as_single_labels(values: Any, description: str) -> np.ndarray:
    """Convert labels to a vector with one entry for each image, and refuse multi-label data.

    Args:
        values: For each image a label, a list of one label, or a one-hot row. A one-hot row becomes
            the index of its 1.
        description: Names the labels in an error message.
    """
    labels = as_array(values, description)
    containers = (list, set, tuple)
    if labels.dtype.kind == "O" and any(isinstance(label, containers) for label in labels.flat):
        rows = [list(label) if isinstance(label, containers) else [label] for label in labels]
        if len(set(map(len, rows))) > 1:
            raise FedNASError(
                f"{description} give some images several labels, or none. {ONE_LABEL_ADVICE}"
            )
        labels = np.array(rows)
    if labels.ndim == 1 or labels.shape[1:] == (1,):
        return labels.reshape(-1)
    if labels.ndim != 2 or labels.dtype.kind not in "biuf" or not np.isin(labels, (0, 1)).all():
        raise FedNASError(
            f"{description} have shape {labels.shape}: several for an image. {ONE_LABEL_ADVICE}"
        )
    not_one_hot = np.count_nonzero(labels.sum(axis=1) != 1)
    if not_one_hot:
        raise FedNASError(
            f"{description} give {not_one_hot:,} images several labels, or none. {ONE_LABEL_ADVICE}"
        )
    return labels.argmax(axis=1)


def _check_range(images: np.ndarray, description: str) -> None:
    """Refuse float images with values that are not finite, or that lie outside 0 to 1."""
    low, high = (float(images.min()), float(images.max())) if images.size else (0.0, 0.0)
    if not np.isfinite([low, high]).all():
        raise FedNASError(f"{description} hold NaN or infinity. Remove or repair those images.")
    if low < -ROUNDING or high > 1 + ROUNDING:
        if low < 0:
            fix = "Give them as they were before normalising, which FedNAS does itself."
        else:
            fix = "Divide them by their full scale, such as 255."
        raise FedNASError(
            f"{description} are floats from {low:.4g} to {high:.4g}, and must lie within 0 to 1. "
            f"{fix}"
        )
