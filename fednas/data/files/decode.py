"""One image, from a file or an array, to uint8 channels × height × width."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fednas.data.files import dicom
from fednas.data.files.deep import deep_values, upright
from fednas.data.files.scale import Decoding, Deep, Extent, Version, eight_bits
from fednas.errors import FedNASError

MAX_PIXELS = 170_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pbm", ".jp2", ".avif"}
)
DICOM_ADVICE = "DICOM files are not read under dataset.decoding=1, which older runs keep."
MISSING = "it is missing"
TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels. Scale it down, or cut it into tiles"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides


@dataclass(frozen=True, slots=True)
class Embedded:
    """An image file that lies inside a larger one."""

    name: str
    content: Callable[[], bytes]

    def __str__(self) -> str:
        return self.name


Source = Path | Embedded


class Unreadable(FedNASError):
    def __init__(self, path: Source, reason: str) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = reason


class Decoded(NamedTuple):
    pixels: np.ndarray
    bits: int | None  # how many bits of a 16-bit file were taken to be in use


def read_image(path: Path, size: tuple[int, int], bits: int | None = None) -> np.ndarray:
    """RGB and upright, scaled to cover `size`, and cropped about the centre."""
    return decode(Path(path), size, bits).pixels


def decode(
    path: Source, size: tuple[int, int], bits: int | None = None, decoding: Decoding | None = None
) -> Decoded:
    """Without a dataset's `decoding`, a deep image is scaled by its own values and `bits`."""
    decoding = decoding or Decoding(2 if is_dicom(path) else 1, bits)
    with _content(path, decoding.version) as image:
        if isinstance(image, Deep):
            levels, used = eight_bits(image, decoding)
            shallow = Image.fromarray(levels)
            if image.alpha is not None:
                shallow.putalpha(Image.fromarray(image.alpha))
        else:
            image.draft(None, (2 * max(size), 2 * max(size)))  # a large JPEG decodes at a fraction
            shallow, used = upright(image), None
        return Decoded(_fitted(_opaque(shallow), size), used)


def extent(path: Source, version: Version) -> Extent | None:
    """None for an image of 8 bits, which costs only its header."""
    with _content(path, version) as image:
        return Extent.of(image) if isinstance(image, Deep) else None


def is_dicom(path: Source) -> bool:
    return _named_dicom(path) or _marked_dicom(path)


def is_image(path: Path) -> bool:
    """Scanners give DICOM files any name. Their index, DICOMDIR, has the same mark."""
    return path.suffix.lower() in SUFFIXES or (is_dicom(path) and path.name.upper() != "DICOMDIR")


def _named_dicom(path: Source) -> bool:
    return isinstance(path, Path) and path.suffix.lower() in dicom.SUFFIXES


def _marked_dicom(path: Source) -> bool:
    with suppress(OSError, ValueError, Unreadable), _bytes(path) as file:
        return file.read(132)[128:] == b"DICM"
    return False


@contextmanager
def _content(path: Source, version: Version) -> Iterator[Image.Image | Deep]:
    """Whatever goes wrong with this file, also while the caller decodes it, is `Unreadable`."""
    try:
        with _bytes(path) as file:
            image = _picture(path, file, version)
            if image is None:
                header = dicom.read_header(file)
                _refuse_huge(path, header.Rows * header.Columns)
                yield dicom.first_frame(header)
            else:
                _refuse_huge(path, image.width * image.height)
                yield deep_values(image, partial(_reopened, path), version) or image
    except (FedNASError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Unreadable(path, TOO_LARGE) from None
    except UnidentifiedImageError:
        reason = DICOM_ADVICE[:-1] if is_dicom(path) else "Save it as PNG or JPEG"
        raise Unreadable(path, f"it is damaged or in another format. {reason}") from None
    except Exception as error:  # a damaged file can make a decoder raise anything
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise Unreadable(path, reason) from None


def _picture(path: Source, file: IO[bytes], version: Version) -> Image.Image | None:
    """None for DICOM, with the file at its start. DICOM's first bytes may pose as TIFF."""
    if version == 1:
        return _opened(file)
    try:
        if file.read(132)[128:] != b"DICM":
            return _opened(file)
    except UnidentifiedImageError:
        if not _named_dicom(path):
            raise
    file.seek(0)
    return None


def _refuse_huge(path: Source, pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise Unreadable(path, TOO_LARGE)


def _bytes(path: Source) -> IO[bytes]:
    if isinstance(path, Embedded):
        return io.BytesIO(path.content())
    if not path.is_file():
        raise Unreadable(path, "it is not a file" if path.exists() else MISSING)
    return path.open("rb")


def _opened(file: IO[bytes]) -> Image.Image:
    Image.init()
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


@contextmanager
def _reopened(path: Source) -> Iterator[Image.Image]:
    with _bytes(path) as file:
        yield _opened(file)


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
