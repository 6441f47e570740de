"""One image, from a file or an array, to uint8 channels × height × width."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fednas.errors import FedNASError

MAX_PIXELS = 170_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pbm", ".jp2", ".avif"}
)
DICOM_ADVICE = "Convert DICOM files to PNG first, such as with DCMTK: dcmj2pnm +on2 IN OUT.png."
# Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one.
OTHER_BYTE = {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA")
    for order, opposite in ("BL", "LB", "NB")
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides


class Unreadable(FedNASError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = reason


class Decoded(NamedTuple):
    pixels: np.ndarray
    bits: int | None  # how many bits of a 16-bit file were taken to be in use


def read_image(path: Path, size: tuple[int, int], bits: int | None = None) -> np.ndarray:
    """RGB and upright, scaled to cover `size`, and cropped about the centre."""
    return decode(Path(path), size, bits).pixels


def decode(path: Path, size: tuple[int, int], bits: int | None = None) -> Decoded:
    too_large = f"it has more than {MAX_PIXELS:,} pixels. Scale it down, or cut it into tiles"
    try:
        if not path.is_file():
            raise Unreadable(path, "it is not a file" if path.exists() else "it is missing")
        with _opened(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Unreadable(path, too_large)
            image.draft(None, (2 * max(size), 2 * max(size)))  # a large JPEG decodes at a fraction
            shallow, used = _eight_bits(image, path, bits)
            return Decoded(_fitted(_opaque(shallow), size), used)
    except (Unreadable, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Unreadable(path, too_large) from None
    except UnidentifiedImageError:
        reason = DICOM_ADVICE[:-1] if is_dicom(path) else "Save it as PNG or JPEG"
        raise Unreadable(path, f"it is damaged or in another format. {reason}") from None
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise Unreadable(path, getattr(error, "strerror", None) or str(error)) from None


def is_dicom(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return path.suffix.lower() in (".dcm", ".dicom") or file.read(132)[128:] == b"DICM"
    return False


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
    with path.open("rb") as file:
        yield Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(Exception):  # damaged EXIF data is no reason to refuse the picture
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _eight_bits(image: Image.Image, path: Path, bits: int | None) -> tuple[Image.Image, int | None]:
    low_bytes = _low_bytes(image, path)
    image = _upright(image)
    if low_bytes is not None:
        values = np.asarray(image, np.uint16)[..., :3] << 8 | low_bytes[..., :3]
    elif image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    else:
        return image, None
    low, high, used = float(values.min()), float(values.max()), None
    if image.mode == "F" and low >= 0 and high <= 255:
        low, high = 0, 1 if high <= 1 else 255
    elif low >= 0 and high < 2**16:
        used = bits or (12 if high < 2**12 else 16)
        low, high = 0, 2**used - 1
    scaled = (values.astype(np.float32) - low) * (255 / (high - low or 1))
    shallow = Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
    if image.mode == "RGBA":
        shallow.putalpha(image.getchannel("A"))
    return shallow, used


def _low_bytes(image: Image.Image, path: Path) -> np.ndarray | None:
    """Of a 16-bit colour file that has not been loaded yet."""
    tiles = []
    for tile in getattr(image, "tile", ()):
        layout, *rest = tile.args if isinstance(tile.args, tuple) and tile.args else [tile.args]
        if layout not in OTHER_BYTE:
            return None
        tiles.append(tile._replace(args=(OTHER_BYTE[layout], *rest)))
    if not tiles:
        return None
    with _opened(path) as again:
        again.tile = tiles  # type: ignore[attr-defined]
        return np.asarray(_upright(again))


def _opaque(image: Image.Image) -> Image.Image:
    """As a viewer shows it on a white page."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if pixels.shape[1:] == size:
        return pixels
    return np.concatenate([_fitted(Image.fromarray(plane), size) for plane in pixels])


def _fitted(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    height, width = size
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
