"""Images of high bit depth, and the one scale that brings those of a dataset to 0 to 255."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field

from fednas.data.files.frames import Frame

# Stored runs and exports keep the decoding that they were made with, so a change to what any file
# becomes, or a new refusal of data, needs a new version. 1 chose a scale for each image, and
# 2 took names as they were spelled and copies as different images. `Reader.legacy` covers both.
# 3 cropped own images, read any file's first frame, and split at random: see `Reader.own_rules`.
Version = Literal[1, 2, 3, 4]
NEWEST: Version = 4
Fit = Literal["crop", "stretch"]  # how an image gets the shape of the network's input
FEWEST_LEVELS = 24  # of grey, over a dataset; 12-bit data on a 16-bit scale has 16
SAMPLED_VALUES = 10_000


def _ascending(window: tuple[float, float]) -> tuple[float, float]:
    if window[0] >= window[1]:
        raise ValueError("should be [low,high], with low below high")
    return window


Window = Annotated[tuple[float, float], AfterValidator(_ascending)]
Bits = Annotated[int, Field(ge=8, le=16)]
Curve = Callable[[np.ndarray], np.ndarray]  # from values to grey levels


@dataclass(frozen=True)
class Decoding:
    """All that it takes to read a new image as a dataset's were read."""

    version: Version = 1
    bits: int | None = None
    window: Window | None = None  # the user's, which overrules a file's own
    scale: Window | None = None  # the dataset's, for the files that have none of their own
    fit: Fit = "crop"
    frame: Frame | None = None  # of a volume or a clip


class Raw(NamedTuple):
    values: np.ndarray  # NaN where the file has none
    full_at_255: bool = False  # values up to 1, or to 255, use the whole range, as floats do
    curve: Curve | None = None  # the file's own
    inverted: bool = False  # low values are white
    alpha: np.ndarray | None = None


class Extent(NamedTuple):
    """What a raw image adds to the choice of a scale."""

    low: float
    high: float
    usual: np.ndarray  # the ends of most of its values
    full_at_255: bool
    own_levels: np.ndarray | None  # `usual` on the file's own curve

    @classmethod
    def of(cls, image: Raw) -> "Extent":
        values = image.values[np.isfinite(image.values)]
        values = values if values.size else np.zeros(1)
        # Of distinct values, so that neither a background nor a hot pixel counts as contrast.
        distinct = np.unique(values[:: values.size // SAMPLED_VALUES | 1]).astype(np.float64)
        spared = min(max(1, len(distinct) // 20), (len(distinct) - 1) // 4)
        usual = distinct[[spared, -1 - spared]]
        own = None if image.curve is None else image.curve(usual)
        return cls(float(values.min()), float(values.max()), usual, image.full_at_255, own)


def linear(window: Window) -> Curve:
    low, high = window
    return lambda values: (values.astype(np.float32) - low) * (255 / (high - low or 1))


def eight_bits(image: Raw, decoding: Decoding) -> tuple[np.ndarray, int | None]:
    """With the number of bits that were taken to be in use, if that was left to this image."""
    window, bits = decoding.window or (None if image.curve else decoding.scale), None
    if window is None and image.curve is None:
        window, bits = _fitting([Extent.of(image)], decoding.bits)
    curve = linear(window) if window else image.curve
    assert curve is not None
    levels = curve(image.values).clip(0, 255)
    return np.nan_to_num(255 - levels if image.inverted else levels).round().astype(np.uint8), bits


def _fitting(extents: Sequence[Extent], bits: int | None) -> tuple[Window, int | None]:
    """The smallest of the usual ranges that holds them all, or else their own."""
    low, high = min(each.low for each in extents), max(each.high for each in extents)
    if low < 0 or high >= 2**16:
        return (low, high if high > low else low + max(1, abs(low))), None
    if high <= 255 and all(each.full_at_255 for each in extents):
        return (0, 1 if high <= 1 else 255), None
    bits = bits or (12 if high < 2**12 else 16)
    return (0, 2**bits - 1), bits


def measure(extents: Sequence[Extent], decoding: Decoding) -> tuple[Window | None, str | None]:
    """The scale for a dataset with these raw images, and any reason to refuse it."""
    if not extents:
        idle = "dataset.window and dataset.bits are for images of more than 8 bits. Remove them."
        return None, idle if decoding.window or decoding.bits else None
    without_own = [each for each in extents if each.own_levels is None]
    scale = _fitting(without_own, decoding.bits)[0] if without_own and not decoding.window else None
    curve = linear(decoding.window or scale or (0, 1))
    levels = [
        curve(each.usual) if decoding.window or each.own_levels is None else each.own_levels
        for each in extents
    ]
    values = np.array([each.usual for each in extents])
    return scale, _lost_contrast(values, np.sort(levels).clip(0, 255), measured=bool(scale))


def _lost_contrast(values: np.ndarray, levels: np.ndarray, measured: bool) -> str | None:
    """Both arrays hold a low and a high end for each image."""
    (low, high), (darkest, brightest) = (
        (np.quantile(ends[:, 0], 0.1), np.quantile(ends[:, 1], 0.9)) for ends in (values, levels)
    )
    if high > low and brightest - darkest < FEWEST_LEVELS:
        near = values[(values >= 2 * low - high) & (values <= 2 * high - low)]  # a rare class too
        low, high = near.min(), near.max()
        return (
            f"The images lose their contrast: most values lie from {low:.7g} to {high:.7g}, which "
            f"become about {round(brightest - darkest) + 1} of the 256 grey levels. Say which "
            f"values are black and white, such as with dataset.window=[{low:.7g},{high:.7g}]."
        )
    lost = values[((np.diff(values) > 0) & (np.diff(levels) < 1))[:, 0]]
    if measured and 10 * len(lost) >= len(values):  # fewer may just be dark
        return (
            f"{len(lost):,} of the {len(values):,} images lose their contrast: their values, "
            f"from {lost.min():.7g} to {lost.max():.7g}, become one or two grey levels in each. "
            "Bring all images to one unit, or set dataset.window=[LOW,HIGH]."
        )
    return None
