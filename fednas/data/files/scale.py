"""Chooses one scale for a dataset's images of more than 8 bits, and maps them to 0 to 255.

A window or scale is a pair of values: the one that becomes black, and the one that becomes white.
"Values" are in a file's own units, and "levels" are grey levels from 0 to 255.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field

from fednas.data.files.frames import Frame

# Stored runs and exports keep the decoding that they were made with, so a change to what any file
# becomes, or a new refusal of data, needs a new version. 1 chose a scale for each image, and
# 2 took names as they were spelled and copies as different images. `Reader.legacy` covers both.
# 3 cropped own images, read any file's first frame, and split at random.
# `Reader.uses_own_data_rules` tells whether what 4 added applies.
Version = Literal[1, 2, 3, 4]
NEWEST: Version = 4
Fit = Literal["crop", "stretch"]  # how an image gets the shape of the network's input
MIN_LEVELS = 24  # of grey, over a dataset; 12-bit data on a 16-bit scale has 16
SAMPLED_VALUES = 10_000  # of each image, to find its typical range


def _require_ascending(window: tuple[float, float]) -> tuple[float, float]:
    """Validate a window: return it unchanged if its low value is below its high one."""
    if window[0] >= window[1]:
        raise ValueError("should be [low,high], with low below high")
    return window


Window = Annotated[tuple[float, float], AfterValidator(_require_ascending)]
Bits = Annotated[int, Field(ge=8, le=16)]
Curve = Callable[[np.ndarray], np.ndarray]  # from values to grey levels


@dataclass(frozen=True)
class Decoding:
    """The settings that turn a file into pixels, kept to read new images like a dataset's."""

    version: Version = 1  # of the reading rules
    bits: int | None = None  # how many bits of 16-bit values the user says are in use
    window: Window | None = None  # the user's, which overrules a file's own
    scale: Window | None = None  # the dataset's, for the files that have none of their own
    fit: Fit = "crop"
    frame: Frame | None = None  # of a volume or a clip


class Raw(NamedTuple):
    """An image's values before they are scaled to 8 bits, with how its file says to show them."""

    values: np.ndarray  # NaN where the file has none
    full_at_255: bool = False  # values up to 1, or to 255, use the whole range, as floats do
    curve: Curve | None = None  # the file's own
    inverted: bool = False  # low values are white
    alpha: np.ndarray | None = None  # opacity, as uint8


class Extent(NamedTuple):
    """The range of one raw image's values, from which the dataset's scale is chosen."""

    low: float
    high: float
    typical_range: np.ndarray  # a low and a high value, without outliers
    full_at_255: bool  # as in `Raw`
    curve_levels: np.ndarray | None  # `typical_range` as levels, if the file has its own curve

    @classmethod
    def of(cls, image: Raw) -> "Extent":
        """Measure the full and the typical range of an image's finite values."""
        values = image.values[np.isfinite(image.values)]
        if not values.size:
            values = np.zeros(1)
        # Of distinct values, so that neither a background nor a hot pixel counts as contrast.
        step = values.size // SAMPLED_VALUES | 1
        distinct = np.unique(values[::step]).astype(np.float64)
        trimmed = min(max(1, len(distinct) // 20), (len(distinct) - 1) // 4)
        typical_range = distinct[[trimmed, -1 - trimmed]]
        levels = None if image.curve is None else image.curve(typical_range)
        low, high = float(values.min()), float(values.max())
        return cls(low, high, typical_range, image.full_at_255, levels)


def linear_curve(window: Window) -> Curve:
    """Return the linear function that maps the window's ends to 0 and 255, without clipping."""
    low, high = window
    return lambda values: (values.astype(np.float32) - low) * (255 / (high - low or 1))


def to_eight_bits(image: Raw, decoding: Decoding) -> tuple[np.ndarray, int | None]:
    """Scale a raw image to uint8.

    The first of these decides: the user's window, the file's own curve, the dataset's scale, and
    the range of the image's own values.

    Returns:
        The scaled image. Also the bit depth that was assumed if its own values decided, or None.
    """
    bits = None
    if decoding.window:
        curve = linear_curve(decoding.window)
    elif image.curve is not None:
        curve = image.curve
    elif decoding.scale is not None:
        curve = linear_curve(decoding.scale)
    else:
        window, bits = _covering_window([Extent.of(image)], decoding.bits)
        curve = linear_curve(window)
    levels = curve(image.values).clip(0, 255)
    if image.inverted:
        levels = 255 - levels
    return np.nan_to_num(levels).round().astype(np.uint8), bits


def _covering_window(extents: Sequence[Extent], bits: int | None) -> tuple[Window, int | None]:
    """Choose the smallest standard window that covers these images, or else their own range.

    The standard windows run from 0 to 1, to 255, and to the largest value of 12 or 16 bits.

    Args:
        extents: The range of each image's values.
        bits: The bit depth that the user gave, if any, which replaces the choice of 12 or 16.

    Returns:
        The window, and the bit depth if it is based on one.
    """
    low = min(extent.low for extent in extents)
    high = max(extent.high for extent in extents)
    if low < 0 or high >= 2**16:
        return (low, high if high > low else low + max(1, abs(low))), None
    if high <= 255 and all(extent.full_at_255 for extent in extents):
        return (0, 1 if high <= 1 else 255), None
    bits = bits or (12 if high < 2**12 else 16)
    return (0, 2**bits - 1), bits


def choose_scale(extents: Sequence[Extent], decoding: Decoding) -> tuple[Window | None, str | None]:
    """Choose a dataset's scale, and check that its images keep their contrast.

    Args:
        extents: The range of values of each image that has more than 8 bits.
        decoding: Holds any window or bit depth that the user gave.

    Returns:
        The scale, or None if no image needs one. Also a message if the data should be refused.
    """
    if not extents:
        if decoding.window or decoding.bits:
            return None, (
                "dataset.window and dataset.bits are for images of more than 8 bits. Remove them."
            )
        return None, None
    scale = None
    without_curve = [extent for extent in extents if extent.curve_levels is None]
    if without_curve and not decoding.window:
        scale, _ = _covering_window(without_curve, decoding.bits)
    curve = linear_curve(decoding.window or scale or (0, 1))
    levels = []
    for extent in extents:
        if decoding.window or extent.curve_levels is None:
            levels.append(curve(extent.typical_range))
        else:
            levels.append(extent.curve_levels)
    values = np.array([extent.typical_range for extent in extents])
    objection = _describe_lost_contrast(
        values, np.sort(levels).clip(0, 255), scale_is_measured=bool(scale)
    )
    return scale, objection


def _describe_lost_contrast(
    values: np.ndarray, levels: np.ndarray, scale_is_measured: bool
) -> str | None:
    """Return an error message if scaling leaves the images too few grey levels, or else None.

    Args:
        values: The low and high end of each image's typical values, images × 2.
        levels: The grey levels that those become, images × 2.
        scale_is_measured: Whether the scale comes from the data, and not from the user or the
            files. Only then are single images checked, as well as the dataset as a whole.
    """
    low, high = np.quantile(values[:, 0], 0.1), np.quantile(values[:, 1], 0.9)
    darkest, brightest = np.quantile(levels[:, 0], 0.1), np.quantile(levels[:, 1], 0.9)
    if high > low and brightest - darkest < MIN_LEVELS:
        # Suggest a somewhat wider window, so that it covers a rare class too.
        near = values[(values >= 2 * low - high) & (values <= 2 * high - low)]
        low, high = near.min(), near.max()
        return (
            f"The images lose their contrast: most values lie from {low:.7g} to {high:.7g}, which "
            f"become about {round(brightest - darkest) + 1} of the 256 grey levels. Say which "
            f"values are black and white, such as with dataset.window=[{low:.7g},{high:.7g}]."
        )
    lost = values[((np.diff(values) > 0) & (np.diff(levels) < 1))[:, 0]]
    if scale_is_measured and 10 * len(lost) >= len(values):  # fewer may just be dark
        return (
            f"{len(lost):,} of the {len(values):,} images lose their contrast: their values, "
            f"from {lost.min():.7g} to {lost.max():.7g}, become one or two grey levels in each. "
            "Bring all images to one unit, or set dataset.window=[LOW,HIGH]."
        )
    return None
