"""Images and labels that a caller holds in memory, checked and brought into one form."""

from typing import Any

import numpy as np
import torch

from fednas.data.labels.combinations import ONE_LABEL
from fednas.errors import FedNASError

SMALLEST_SIDE = 8
ROUNDING = 0.5 / 255  # resizing may leave a float this far outside 0 to 1


def as_array(given: Any, what: str) -> np.ndarray:
    try:
        if isinstance(given, torch.Tensor):
            # NumPy has no bfloat16.
            return (given.float() if given.dtype == torch.bfloat16 else given).numpy(force=True)
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FedNASError(f"{what} do not form one array ({error}). Stack them first.") from None


def as_pixels(given: Any, what: str) -> np.ndarray:
    """Images × channels × height × width. `what` names the images in an error."""
    images = as_array(given, what)
    shape = images.shape
    if images.ndim not in (3, 4):
        raise FedNASError(
            f"{what} have shape {shape}. Give images × channels × height × width, "
            "or images × height × width for grey ones."
        )
    if min(shape[-2:]) < SMALLEST_SIDE or 0 in shape[1:]:
        fix = "Move the channels to the second axis: torch.as_tensor(images).movedim(-1, -3)."
        raise FedNASError(
            f"{what} have shape {shape}, and need a height and a width, the last two axes, of "
            f"{SMALLEST_SIDE} or more. {fix if shape[-1] <= 4 else 'Enlarge them.'}"
        )
    if images.ndim == 3:
        images = images[:, None]
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind != "f":
        raise FedNASError(
            f"{what} are {images.dtype}. Give uint8 from 0 to 255, or floats from 0 to 1."
        )
    _check_range(images, what)
    pixels = np.empty(images.shape, np.uint8)
    for index, image in enumerate(images):  # one by one: a second float copy may not fit
        pixels[index] = np.rint(image.astype(np.float32).clip(0, 1) * 255)
    return pixels


def as_labels(given: Any, what: str) -> np.ndarray:
    """One whole number from 0, or one name, for each image."""
    if isinstance(given, list) and len({len(x) for x in given if isinstance(x, list)}) > 1:
        given = np.fromiter(given, dtype=object, count=len(given))
    labels = single_labels(given, what)
    if as_array(given, what).shape[1:] not in ((), (1,)):
        raise FedNASError(f"{what} are one-hot. Give labels.argmax(1), and any names as classes=.")
    if labels.dtype.kind == "O":  # as a column of a pandas table is
        if len({isinstance(label, str) for label in labels}) > 1:
            raise FedNASError(f"{what} mix names with other values. Give every image a name.")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "U":
        return labels
    if labels.dtype.kind not in "biuf":
        raise FedNASError(f"{what} are {labels.dtype}. Give whole numbers, or names as str.")
    numbers = labels.astype(np.float64)
    wrong = ~((numbers >= 0) & (numbers < 2**53) & (numbers == np.round(numbers)))
    if wrong.any():
        raise FedNASError(
            f"{what} include {labels[wrong][0]}. Give whole numbers from 0, or names."
        )
    return labels.astype(np.int64)


def single_labels(given: Any, what: str) -> np.ndarray:
    """One entry for each image. A row of zeros with a single one gives that one's place."""
    labels = as_array(given, what)
    if labels.dtype.kind == "O" and any(isinstance(x, list | set | tuple) for x in labels.flat):
        rows = [list(each) if isinstance(each, list | set | tuple) else [each] for each in labels]
        if len(set(map(len, rows))) > 1:
            raise FedNASError(f"{what} give some images several labels, or none. {ONE_LABEL}")
        labels = np.array(rows)
    if labels.ndim == 1 or labels.shape[1:] == (1,):
        return labels.reshape(-1)
    if labels.ndim != 2 or labels.dtype.kind not in "biuf" or not np.isin(labels, (0, 1)).all():
        raise FedNASError(f"{what} have shape {labels.shape}: several for an image. {ONE_LABEL}")
    if wrong := np.count_nonzero(labels.sum(axis=1) != 1):
        raise FedNASError(f"{what} give {wrong:,} images several labels, or none. {ONE_LABEL}")
    return labels.argmax(axis=1)


def _check_range(images: np.ndarray, what: str) -> None:
    low, high = (float(images.min()), float(images.max())) if images.size else (0.0, 0.0)
    if not np.isfinite([low, high]).all():
        raise FedNASError(f"{what} hold NaN or infinity. Remove or mend those images.")
    if low < -ROUNDING or high > 1 + ROUNDING:
        normalised = "Give them as they were before normalising, which FedNAS does itself."
        raise FedNASError(
            f"{what} are floats from {low:.4g} to {high:.4g}, and must lie within 0 to 1. "
            + (normalised if low < 0 else "Divide them by their full scale, such as 255.")
        )
