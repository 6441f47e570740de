"""Decodes and resizes one image, from a file or an array, to uint8 channels × height × width.

A `Source` is an image file, on disk or `Embedded` in a larger file. A `Raw` image has more than 8
bits, and must still be scaled to 0 to 255. A `Decoding` holds the settings for that, for the frame
to read and for resizing, with the `Version` of the reading rules.
"""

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
from fednas.data.files.frames import frame_index, frame_pages
from fednas.data.files.raw import load_upright, read_raw_values
from fednas.data.files.scale import NEWEST, Decoding, Extent, Fit, Raw, Version, to_eight_bits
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
    content: Callable[[], bytes]  # reads the image file's bytes
    stamp: object  # for the cache: it changes when the content does

    def __str__(self) -> str:
        """Return the image's name, as messages show it."""
        return self.name


Source = Path | Embedded
Size = tuple[int, int]  # height and width


class Unreadable(FedNASError):
    """The error for an image file that is missing, damaged or too large."""

    def __init__(self, path: Source, reason: str) -> None:
        """Name the file and the `reason`, a clause such as "it is missing", in the message."""
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = reason


class Decoded(NamedTuple):
    """A decoded image."""

    pixels: np.ndarray  # uint8, 3 × height × width
    bits: int | None  # how many bits of a 16-bit file were taken to be in use


def read_image(path: Path, size: Size, bits: int | None = None) -> np.ndarray:
    """Read an image file as upright RGB, scaled to cover `size` and cropped about the centre.

    Args:
        path: The file.
        size: The height and width of the result, which is uint8 of 3 × height × width.
        bits: How many bits of a 16-bit file are in use. None guesses that from its values.
    """
    return decode(Path(path), size, bits).pixels


def decode(
    path: Source, size: Size | None, bits: int | None = None, decoding: Decoding | None = None
) -> Decoded:
    """Decode an image file to upright 8-bit RGB, or raise `Unreadable`.

    Args:
        path: The file.
        size: The height and width to resize it to. None keeps the file's own.
        bits: How many bits of a 16-bit file are in use. It counts only without `decoding`.
        decoding: How the image's dataset is read. Without it, an image of more than 8 bits is
            scaled by its own values.
    """
    decoding = decoding or Decoding(2 if is_dicom(path) else 1, bits)
    with _open_frame(path, decoding) as image:
        used_bits = None
        if isinstance(image, Raw):
            levels, used_bits = to_eight_bits(image, decoding)
            picture = Image.fromarray(levels)
            if image.alpha is not None:
                picture.putalpha(Image.fromarray(image.alpha))
        else:
            if size:  # a large JPEG can be decoded at a fraction of its size
                image.draft(None, (2 * max(size), 2 * max(size)))
            picture = load_upright(image)
        size = size or (picture.height, picture.width)
        return Decoded(_fit_to_size(_to_rgb_on_white(picture), size, decoding.fit), used_bits)


def measure_extent(path: Source, decoding: Decoding) -> Extent | None:
    """Measure the range of values in an image file of more than 8 bits.

    An image of 8 bits gives None, and only its header is read.
    """
    with _open_frame(path, decoding) as image:
        return Extent.of(image) if isinstance(image, Raw) else None


def frame_count(path: Source) -> int:
    """Count a file's frames without decoding them. One that cannot be read counts as one."""
    with suppress(Unreadable), open_source(path) as file:
        image = _open_unless_dicom(path, file, NEWEST)
        if image is None:
            return dicom.frame_count(dicom.read_header(file.read(), NEWEST))
        return len(frame_pages(image))
    return 1


def is_dicom(path: Source) -> bool:
    """Tell whether a file is DICOM, by its suffix or by the marker in its header."""
    return _has_dicom_suffix(path) or _has_dicom_marker(path)


def is_image(path: Path) -> bool:
    """Tell whether a file is an image that can be decoded, by its suffix or as a DICOM file.

    Scanners give DICOM files any name. Their index, DICOMDIR, has the same marker but is no image.
    """
    return path.suffix.lower() in SUFFIXES or (is_dicom(path) and path.name.upper() != "DICOMDIR")


def _has_dicom_suffix(path: Source) -> bool:
    """Tell whether this is a file on disk whose name ends in .dcm or .dicom."""
    return isinstance(path, Path) and path.suffix.lower() in dicom.SUFFIXES


def _has_dicom_marker(path: Source) -> bool:
    """Tell whether the file has "DICM" after a preamble of 128 bytes. An unreadable one has not."""
    with suppress(Unreadable), open_source(path) as file:
        return file.read(132)[128:] == b"DICM"
    return False


@contextmanager
def _open_frame(path: Source, decoding: Decoding) -> Iterator[Image.Image | Raw]:
    """Open the frame of a file that `decoding` chooses, for a `with` block.

    Yields:
        A `Raw` image if its values must still be scaled, and otherwise a Pillow image.
    """
    with open_source(path) as file:
        image = _open_unless_dicom(path, file, decoding.version)
        if image is None:
            header = dicom.read(file, decoding.version)
            _refuse_huge(path, header.Rows * header.Columns)
            yield dicom.decode_frame(header, decoding)
        else:
            _refuse_huge(path, image.width * image.height)
            if decoding.version > 3 or decoding.frame is not None:
                frames = frame_pages(image)
                image.seek(frames[frame_index(decoding.frame, len(frames))])
                _refuse_huge(path, image.width * image.height)
            reopen = partial(_reopen_page, path, image.tell())
            yield read_raw_values(image, reopen, decoding.version) or image


@contextmanager
def open_source(path: Source) -> Iterator[IO[bytes]]:
    """Open an image file's bytes for a `with` block, and turn any failure into `Unreadable`.

    That includes failures inside the block, while the caller decodes the file.
    """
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


def _open_unless_dicom(path: Source, file: IO[bytes], version: Version) -> Image.Image | None:
    """Open a file with Pillow, or rewind it and return None if it is DICOM.

    The DICOM marker is checked first, as the first bytes of such a file may look like TIFF.

    Args:
        path: Where the file is. Its suffix identifies DICOM that lacks the marker.
        file: The open file, at its start.
        version: That of the reading rules. Version 1 knows no DICOM.
    """
    if version == 1:
        return _open_with_pillow(file)
    try:
        if file.read(132)[128:] != b"DICM":
            return _open_with_pillow(file)
    except UnidentifiedImageError:
        if not _has_dicom_suffix(path):
            raise
    file.seek(0)
    return None


def _refuse_huge(path: Source, pixel_count: int) -> None:
    """Raise `Unreadable` for this file if its image has more than `MAX_PIXELS`."""
    if pixel_count > MAX_PIXELS:
        raise Unreadable(path, TOO_LARGE)


def _open_with_pillow(file: IO[bytes]) -> Image.Image:
    """Open an image in one of the supported `FORMATS`, without loading its pixels yet."""
    Image.init()
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


@contextmanager
def _reopen_page(path: Source, page: int) -> Iterator[Image.Image]:
    """Open a file once more with Pillow, at the given page of a multi-page image."""
    with open_source(path) as file:
        image = _open_with_pillow(file)
        image.seek(page)
        yield image


def _to_rgb_on_white(image: Image.Image) -> Image.Image:
    """Convert an image to RGB, with white showing wherever it is transparent."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resized(pixels: np.ndarray, size: Size, fit: Fit = "crop") -> np.ndarray:
    """Resize a uint8 image of channels × height × width.

    Args:
        pixels: The image.
        size: The new height and width.
        fit: "stretch" keeps all of the image. "crop" keeps its proportions, and cuts off the sides
            that stick out.
    """
    if pixels.shape[1:] == size:
        return pixels
    return np.concatenate([_fit_to_size(Image.fromarray(plane), size, fit) for plane in pixels])


def _fit_to_size(image: Image.Image, size: Size, fit: Fit) -> np.ndarray:
    """Stretch or centre-crop a Pillow image to `size`, as an array of channels × height × width."""
    height, width = size
    if fit == "stretch":
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    elif image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
