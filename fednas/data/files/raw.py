"""Reads the full values of images of more than 8 bits, some of which Pillow would drop.

The result is a `Raw` image: the values, with what the file says about displaying them. A "tile" is
Pillow's record of how to decode one region of an image that it has not loaded yet.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fednas.data.files.scale import Raw, Version, linear_curve

# Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one.
OTHER_BYTE = {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA")
    for order, opposite in ("BL", "LB", "NB")
}
# TIFF's tags.
BITS_PER_SAMPLE = 258
PHOTOMETRIC = 262
SAMPLE_FORMAT = 339
NO_DATA = 42113
# Values of those tags.
WHITE_IS_ZERO = 0
UNSIGNED = (1,)
SIGNED = (2,)

Reopen = Callable[[], AbstractContextManager[Image.Image]]


def load_upright(image: Image.Image) -> Image.Image:
    """Load an image's pixels, turn it in place as its EXIF orientation says, and return it."""
    image.load()
    with suppress(Exception):  # damaged EXIF data is no reason to refuse the picture
        ImageOps.exif_transpose(image, in_place=True)
    return image


def read_raw_values(image: Image.Image, reopen: Reopen, version: Version) -> Raw | None:
    """Read the full values of an image of more than 8 bits, or give None for an ordinary one.

    Args:
        image: Opened but not loaded yet. An ordinary image stays unloaded.
        reopen: Opens the same page again, as 16-bit colour is read in two passes.
        version: That of the reading rules, which a stored run keeps.
    """
    layouts = {_decoder_arguments(tile)[0] for tile in getattr(image, "tile", ())}
    if layouts and layouts <= OTHER_BYTE.keys():
        with reopen() as second_copy:
            low = _load_with_layouts(second_copy, OTHER_BYTE)
        high = np.asarray(load_upright(image))
        values = high[..., :3].astype(np.uint16) << 8 | low[..., :3]
        return Raw(values, alpha=high[..., 3] if image.mode == "RGBA" else None)
    is_deep_grey = image.mode.startswith(("I", "F"))
    if version == 1:
        if not is_deep_grey:
            return None
        values = np.nan_to_num(np.asarray(load_upright(image)), posinf=0, neginf=0)
        return Raw(values, full_at_255=image.mode == "F")
    if layouts == {"LA;16B"}:  # grey and alpha, of two bytes each
        parts = _load_with_layouts(image, {"LA;16B": "RGBA"})
        return Raw(parts[..., 0].astype(np.uint16) << 8 | parts[..., 1], alpha=parts[..., 2])
    tags = getattr(image, "tag_v2", {})
    if is_deep_grey or (image.mode == "L" and tags.get(SAMPLE_FORMAT) == SIGNED):
        return _read_grey(image, tags)
    return None


def _read_grey(image: Image.Image, tags: Mapping[int, Any]) -> Raw:
    """Read a grey image of signed, wide or float values, with its range and transparency.

    Args:
        image: Opened but not loaded yet.
        tags: Its TIFF tags, or none for another format.
    """
    tile = image.tile[0] if hasattr(image, "tile") else None
    values = np.asarray(load_upright(image))
    brightest = None
    # Pillow stretches a PGM file to 65,535. That value itself says no more than "two bytes".
    if tile and tile.codec_name.startswith("ppm") and _decoder_arguments(tile)[-1] < 65535:
        brightest = _decoder_arguments(tile)[-1]
        values = np.rint(values * (brightest / 65535))
    elif tags.get(BITS_PER_SAMPLE) == (12,):
        brightest = 2**12 - 1
    elif image.mode == "L":
        values = values.view(np.int8)
    elif tags.get(BITS_PER_SAMPLE) == (32,) and tags.get(SAMPLE_FORMAT, UNSIGNED) == UNSIGNED:
        values = values.view(np.uint32)
    alpha = None
    transparent_value = image.info.get("transparency")
    if transparent_value is not None:
        alpha = np.where(values == transparent_value, 0, 255).astype(np.uint8)
    if NO_DATA in tags or image.mode == "F":
        absent = np.isinf(values) | (values == float(tags.get(NO_DATA, "nan")))
        values = np.where(absent, np.nan, values)
    return Raw(
        values,
        full_at_255=image.mode == "F",
        curve=None if brightest is None else linear_curve((0, brightest)),
        inverted=tags.get(PHOTOMETRIC) == WHITE_IS_ZERO,
        alpha=alpha,
    )


def _decoder_arguments(tile: Any) -> tuple[Any, ...]:
    """Return a tile's decoder arguments as a tuple. The first names the layout of the bytes."""
    return tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)


def _load_with_layouts(image: Any, layouts: dict[str, str]) -> np.ndarray:
    """Load a Pillow image as an upright array, telling its decoder a different byte layout.

    Args:
        image: Opened but not loaded yet.
        layouts: Maps each layout (Pillow's "raw mode") of the file to the one to use instead.
    """
    image.tile = [
        tile._replace(args=(layouts[_decoder_arguments(tile)[0]], *_decoder_arguments(tile)[1:]))
        for tile in image.tile
    ]
    return np.asarray(load_upright(image))
