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
from fednas.data.files.frames import frame_index, pages
from fednas.data.files.raw import raw_values, upright
from fednas.data.files.scale import NEWEST, Decoding, Extent, Fit, Raw, Version, eight_bits
from fednas.errors import FedNASError

MAX_PIXELS = 170_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pbm", ".jp2", ".avif"}
)
MISSING = "it is missing"
TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels. Scale it down, or cut it into tiles"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides


@dataclass(frozen=True, slots=True)
class Embedded:
    """An image file that lies inside a larger one."""

    name: str
    content: Callable[[], bytes]
    stamp: object  # for the cache: it changes when the content does

    def __str__(self) -> str:
        return self.name


Source = Path | Embedded
Size = tuple[int, int]  # height and width


class Unreadable(FedNASError):
    def __init__(self, path: Source, reason: str) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = reason


class Decoded(NamedTuple):
    pixels: np.ndarray
    bits: int | None  # how many bits of a 16-bit file were taken to be in use


def read_image(path: Path, size: Size, bits: int | None = None) -> np.ndarray:
    """RGB and upright, scaled to cover `size`, and cropped about the centre."""
    return decode(Path(path), size, bits).pixels


def decode(
    path: Source, size: Size | None, bits: int | None = None, decoding: Decoding | None = None
) -> Decoded:
    """No `size` keeps the file's. Without a `decoding`, raw values are scaled by themselves."""
    decoding = decoding or Decoding(2 if is_dicom(path) else 1, bits)
    with _content(path, decoding) as image:
        if isinstance(image, Raw):
            levels, used = eight_bits(image, decoding)
            picture = Image.fromarray(levels)
            if image.alpha is not None:
                picture.putalpha(Image.fromarray(image.alpha))
        else:
            if size:  # a large JPEG decodes at a fraction
                image.draft(None, (2 * max(size), 2 * max(size)))
            picture, used = upright(image), None
        return Decoded(_fitted(_opaque(picture), size or picture.size[::-1], decoding.fit), used)


def extent(path: Source, decoding: Decoding) -> Extent | None:
    """None for an image of 8 bits, which costs only its header."""
    with _content(path, decoding) as image:
        return Extent.of(image) if isinstance(image, Raw) else None


def frame_count(path: Source) -> int:
    """Count a file's frames without decoding them. One that cannot be read counts as one."""
    with suppress(Unreadable), reading(path) as file:
        image = _picture(path, file, NEWEST)
        if image is None:
            return dicom.frame_count(dicom.without_pixels(file.read(), NEWEST))
        return len(pages(image))
    return 1


def is_dicom(path: Source) -> bool:
    return _named_dicom(path) or _marked_dicom(path)


def is_image(path: Path) -> bool:
    """Scanners give DICOM files any name. Their index, DICOMDIR, has the same mark."""
    return path.suffix.lower() in SUFFIXES or (is_dicom(path) and path.name.upper() != "DICOMDIR")


def _named_dicom(path: Source) -> bool:
    return isinstance(path, Path) and path.suffix.lower() in dicom.SUFFIXES


def _marked_dicom(path: Source) -> bool:
    with suppress(Unreadable), reading(path) as file:
        return file.read(132)[128:] == b"DICM"
    return False


@contextmanager
def _content(path: Source, decoding: Decoding) -> Iterator[Image.Image | Raw]:
    with reading(path) as file:
        image = _picture(path, file, decoding.version)
        if image is None:
            header = dicom.read(file, decoding.version)
            _refuse_huge(path, header.Rows * header.Columns)
            yield dicom.chosen_frame(header, decoding)
        else:
            _refuse_huge(path, image.width * image.height)
            if decoding.version > 3 or decoding.frame is not None:
                frames = pages(image)
                image.seek(frames[frame_index(decoding.frame, len(frames))])
                _refuse_huge(path, image.width * image.height)
            reopen = partial(_reopened, path, image.tell())
            yield raw_values(image, reopen, decoding.version) or image


@contextmanager
def reading(path: Source) -> Iterator[IO[bytes]]:
    """Whatever goes wrong with this file, also while the caller decodes it, is `Unreadable`."""
    try:
        if isinstance(path, Path) and not path.is_file():
            raise Unreadable(path, "it is not a file" if path.exists() else MISSING)
        with path.open("rb") if isinstance(path, Path) else io.BytesIO(path.content()) as file:
            yield file
    except (FedNASError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Unreadable(path, TOO_LARGE) from None
    except UnidentifiedImageError:
        raise Unreadable(path, "it is damaged or in another format. Save it as PNG") from None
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


def _opened(file: IO[bytes]) -> Image.Image:
    Image.init()
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


@contextmanager
def _reopened(path: Source, page: int) -> Iterator[Image.Image]:
    with reading(path) as file:
        image = _opened(file)
        image.seek(page)
        yield image


def _opaque(image: Image.Image) -> Image.Image:
    """As a viewer shows it on a white page."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resized(pixels: np.ndarray, size: Size, fit: Fit = "crop") -> np.ndarray:
    """Bring a uint8 image of channels × height × width to that size."""
    if pixels.shape[1:] == size:
        return pixels
    return np.concatenate([_fitted(Image.fromarray(plane), size, fit) for plane in pixels])


def _fitted(image: Image.Image, size: Size, fit: Fit) -> np.ndarray:
    height, width = size
    if fit == "stretch":
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    elif image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
