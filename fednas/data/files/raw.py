"""The values of a file of high bit depth, and what it says of them. Pillow drops some of both."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fednas.data.files.scale import Raw, Version, linear

# Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one.
OTHER_BYTE = {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA")
    for order, opposite in ("BL", "LB", "NB")
}
BITS_PER_SAMPLE, PHOTOMETRIC, SAMPLE_FORMAT, NO_DATA = 258, 262, 339, 42113  # TIFF's tags
WHITE_IS_ZERO, UNSIGNED, SIGNED = 0, (1,), (2,)

Reopen = Callable[[], AbstractContextManager[Image.Image]]


def upright(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(Exception):  # damaged EXIF data is no reason to refuse the picture
        ImageOps.exif_transpose(image, in_place=True)
    return image


def raw_values(image: Image.Image, reopen: Reopen, version: Version) -> Raw | None:
    """Of an image that has not been loaded yet. One of 8 bits gives None, and stays unloaded."""
    layouts = {_arguments(tile)[0] for tile in getattr(image, "tile", ())}
    if layouts and layouts <= OTHER_BYTE.keys():
        with reopen() as again:
            low = _loaded_as(again, OTHER_BYTE)
        high = np.asarray(upright(image))
        values = high[..., :3].astype(np.uint16) << 8 | low[..., :3]
        return Raw(values, alpha=high[..., 3] if image.mode == "RGBA" else None)
    is_wide = image.mode.startswith(("I", "F"))
    if version == 1:
        if not is_wide:
            return None
        values = np.nan_to_num(np.asarray(upright(image)), posinf=0, neginf=0)
        return Raw(values, full_at_255=image.mode == "F")
    if layouts == {"LA;16B"}:  # grey and alpha, of two bytes each
        parts = _loaded_as(image, {"LA;16B": "RGBA"})
        return Raw(parts[..., 0].astype(np.uint16) << 8 | parts[..., 1], alpha=parts[..., 2])
    tags = getattr(image, "tag_v2", {})
    if is_wide or (image.mode == "L" and tags.get(SAMPLE_FORMAT) == SIGNED):
        return _grey(image, tags)
    return None


def _grey(image: Image.Image, tags: Mapping[int, Any]) -> Raw:
    tile = image.tile[0] if hasattr(image, "tile") else None
    values, brightest = np.asarray(upright(image)), None
    # Pillow stretches a PGM file to 65,535. That value itself says no more than "two bytes".
    if tile and tile.codec_name.startswith("ppm") and (stated := _arguments(tile)[-1]) < 65535:
        values, brightest = np.rint(values * (stated / 65535)), stated
    elif tags.get(BITS_PER_SAMPLE) == (12,):
        brightest = 2**12 - 1
    elif image.mode == "L":
        values = values.view(np.int8)
    elif tags.get(BITS_PER_SAMPLE) == (32,) and tags.get(SAMPLE_FORMAT, UNSIGNED) == UNSIGNED:
        values = values.view(np.uint32)
    clear = image.info.get("transparency")
    alpha = None if clear is None else np.where(values == clear, 0, 255).astype(np.uint8)
    if NO_DATA in tags or image.mode == "F":
        absent = np.isinf(values) | (values == float(tags.get(NO_DATA, "nan")))
        values = np.where(absent, np.nan, values)
    curve = None if brightest is None else linear((0, brightest))
    return Raw(values, image.mode == "F", curve, tags.get(PHOTOMETRIC) == WHITE_IS_ZERO, alpha)


def _arguments(tile: Any) -> tuple[Any, ...]:
    """Its decoder's. The first names the layout of the bytes."""
    return tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)


def _loaded_as(image: Any, layouts: dict[str, str]) -> np.ndarray:
    image.tile = [
        tile._replace(args=(layouts[_arguments(tile)[0]], *_arguments(tile)[1:]))
        for tile in image.tile
    ]
    return np.asarray(upright(image))
