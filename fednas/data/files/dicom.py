"""Reads one frame of a DICOM file, following part 3, section C.11 of the standard.

`header` is a pydicom dataset: a file's tags, with or without its encoded pixels. `version` is that
of FedNAS's reading rules, which a stored run keeps. A `Curve` maps a file's values to grey levels
from 0 to 255, and a `Raw` image is values to which such a curve has not been applied yet.
"""

import io
import re
import warnings
import zlib
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from PIL import Image

from fednas.data.files.frames import frame_index
from fednas.data.files.scale import Curve, Decoding, Raw, Version, linear_curve
from fednas.errors import FedNASError

SUFFIXES = frozenset({".dcm", ".dicom"})
PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
DEFLATED = b"1.2.840.10008.1.2.1.99"  # the transfer syntax that compresses the whole file
# A file may inflate to the larger of so many bytes and so many times its size.
SMALL_BYTES = 100_000_000
MAX_INFLATION = 50
INFLATED_AT_ONCE = 2**13  # bytes of the file, which give at most 1,032 times as many

# It warns of every tag that bends the standard, and few of those affect the pixels.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.(valuerep|charset)")


def _import_pydicom() -> Any:
    """Return the optional pydicom module, or raise an error that says how to install it."""
    if find_spec("pydicom") is None:
        raise FedNASError(
            "There are DICOM files, which need an optional install: pip install pydicom"
        )
    import pydicom

    return pydicom


def patient_id(content: bytes, version: Version) -> str:
    """Read the PatientID from a DICOM file's bytes, or give "" if it has none or is damaged."""
    _import_pydicom()
    with suppress(Exception):  # decoding will report a damaged file
        return str(read_header(content, version).get("PatientID") or "").strip()
    return ""


def read_header(content: bytes, version: Version) -> Any:
    """Parse the tags that come before the pixels in a DICOM file's bytes."""
    return _parse(content, version, stop_before_pixels=True)


def frame_count(header: Any) -> int:
    """Return how many frames the file says that it has, and at least 1."""
    return max(1, int(header.get("NumberOfFrames") or 1))


def _parse(content: bytes, version: Version, stop_before_pixels: bool = False) -> Any:
    """Parse a DICOM file's bytes into a pydicom dataset, refusing one that inflates hugely."""
    pydicom = _import_pydicom()
    if version > 3 and DEFLATED in content:
        _refuse_huge_inflation(content)
    # From memory, since a file sets aside room for any length that it is asked for, however false.
    return pydicom.dcmread(io.BytesIO(content), stop_before_pixels=stop_before_pixels, force=True)


def _refuse_huge_inflation(content: bytes) -> None:
    """Raise ValueError if a deflated DICOM file's bytes would decompress beyond the limit.

    This decompresses piece by piece. pydicom would do it all at once, even for the header alone.
    """
    from pydicom.filereader import read_dataset, read_preamble

    file = io.BytesIO(content)
    read_preamble(file, force=True)
    # The file's own tags, and any of a network command, come first and are never compressed.
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    read_dataset(file, True, True, stop_when=lambda tag, *_: tag.group != 0)
    if meta.get("TransferSyntaxUID") != DEFLATED.decode():
        return
    limit = max(SMALL_BYTES, MAX_INFLATION * len(content))
    size = 0
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (chunk := file.read(INFLATED_AT_ONCE)):
        size += len(inflater.decompress(chunk))
        if size > limit:
            raise ValueError(
                f"it inflates to more than {limit:,} bytes. If that is intended, save it "
                "uncompressed"
            )


def read(file: IO[bytes], version: Version) -> Any:
    """Parse a whole DICOM file, and check that it has pixels for which a decoder is installed.

    Old files that lack the preamble are accepted.

    Returns:
        The pydicom dataset, with its pixels still encoded.
    """
    pydicom = _import_pydicom()
    header = _parse(file.read(), version)
    if not any(name in header for name in PIXEL_TAGS):
        raise ValueError("it is damaged, or a DICOM file that holds no image")
    if "TransferSyntaxUID" not in header.file_meta:
        header.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    syntax = header.file_meta.TransferSyntaxUID
    decoder = pydicom.pixels.get_decoder(syntax)
    # pylibjpeg alone reads every compression, and JPEG of 12 bits.
    missing = "".join(line for line in decoder.missing_dependencies if line.startswith("pylibjpeg"))
    is_12_bit_jpeg = (
        version > 2 and syntax == pydicom.uid.JPEGExtended12Bit and header.BitsStored > 8
    )
    if not decoder.is_available or (is_12_bit_jpeg and missing):
        raise FedNASError(
            f"Some DICOM files are stored as {syntax.name}, for which pydicom needs a decoder. "
            f"Run: pip install {' '.join(re.findall(r'([a-z-]+)>=', missing))}"
        )
    return header


def decode_frame(header: Any, decoding: Decoding) -> Raw | Image.Image:
    """Decode the frame of a DICOM file that `decoding.frame` chooses, or else the first.

    Returns:
        For a grey image, its values in the file's own units, such as Hounsfield's, with any curve
        that the file gives. For a colour image, the finished 8-bit picture.
    """
    from pydicom.pixels import apply_modality_lut, pixel_array

    index = 0 if decoding.frame is None else frame_index(decoding.frame, frame_count(header))
    stored = pixel_array(header, index=index)
    interpretation = header.PhotometricInterpretation
    corrects_pydicom = decoding.version > 2  # where it misreads a file
    if interpretation == "PALETTE COLOR":
        return _apply_palette(stored, header, corrects_pydicom)
    if stored.ndim == 3:  # pydicom has turned YBR into RGB
        return _colour_image(stored, header.BitsStored)

    rescaling = _frame_tags(header, "PixelValueTransformationSequence", index)
    for name, neutral in (("RescaleSlope", 1), ("RescaleIntercept", 0)):
        if corrects_pydicom and name in rescaling and rescaling.get(name) is None:
            setattr(rescaling, name, neutral)
    values = apply_modality_lut(stored, rescaling)
    is_float = stored.dtype.kind == "f"

    signed = None  # whether a rescaled value can be negative
    if corrects_pydicom and not is_float:
        largest = 2**header.BitsStored - 1
        smallest = -largest if stored.dtype.kind == "i" else 0
        signed = apply_modality_lut(np.array([smallest, largest]), rescaling).min() < 0
    curve = _display_curve(_frame_tags(header, "FrameVOILUTSequence", index), signed)
    # Writers give 16 bits to data of any depth, so only fewer say something.
    states_depth = (
        corrects_pydicom
        and stored.dtype == np.uint16
        and header.BitsStored < 16
        and not decoding.bits
    )
    knows_depth = stored.dtype == np.uint8 or states_depth
    if curve is None and knows_depth and np.array_equal(values, stored):
        curve = linear_curve((0, 2**header.BitsStored - 1))

    padding = header.get("PixelPaddingValue")
    if isinstance(padding, int):
        ends = np.array([padding, header.get("PixelPaddingRangeLimit", padding)])
        low, high = np.sort(ends.astype(stored.dtype))  # writers mix up signed and unsigned
        values = np.where((low <= stored) & (stored <= high), np.nan, values)
    inverted = interpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    return Raw(values, full_at_255=is_float, curve=curve, inverted=inverted)


def _apply_palette(stored: np.ndarray, header: Any, corrects_pydicom: bool) -> Image.Image:
    """Turn a frame of palette indices into an 8-bit RGB picture.

    Args:
        stored: The indices, height × width.
        header: The file, which holds the palette.
        corrects_pydicom: Whether to handle big-endian palettes and 8-bit entries that are stored in
            16 bits, which pydicom misreads.
    """
    if corrects_pydicom and header.original_encoding[1] is False:  # big-endian
        for colour in ("Red", "Green", "Blue"):
            name = f"{colour}PaletteColorLookupTableData"
            if table := header.get(name):
                setattr(header, name, np.frombuffer(table, ">u2").astype("<u2").tobytes())
    colours = _import_pydicom().pixels.apply_color_lut(stored, header)[..., :3]
    has_8_bit_entries = (
        corrects_pydicom
        and header.RedPaletteColorLookupTableDescriptor[2] == 8
        and colours.max() < 256
    )
    return _colour_image(colours, 8 if has_8_bit_entries else 8 * colours.itemsize)


def _colour_image(values: np.ndarray, bits: int) -> Image.Image:
    """Scale RGB values of that bit depth, height × width × 3, to an 8-bit Pillow image."""
    levels = linear_curve((0, 2**bits - 1))(values)
    return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))


def _frame_tags(header: Any, sequence_name: str, frame: int) -> Any:
    """Find the tags that hold one frame's rescaling or window.

    A multi-frame file keeps them in the named sequence, for each frame or shared by all. Any other
    file keeps them in `header` itself, which is then returned.
    """
    per_frame = header.get("PerFrameFunctionalGroupsSequence") or ()
    shared = header.get("SharedFunctionalGroupsSequence") or ()
    for groups in (*per_frame[frame : frame + 1], *shared[:1]):
        if groups.get(sequence_name):
            return groups.get(sequence_name)[0]
    return header


def _display_curve(tags: Any, signed: bool | None) -> Curve | None:
    """Build the curve of the file's first lookup table or window. With neither, give None.

    pydicom's windowing ends in a range that varies with the file, so the formulas are here.

    Args:
        tags: The frame's tags on how to display it.
        signed: Whether a rescaled value can be negative, or None to trust pydicom on that.
    """
    if tags.get("VOILUTSequence"):
        return _lookup_table_curve(tags.VOILUTSequence[0], signed)
    window = tags.get("WindowCenter"), tags.get("WindowWidth")
    if None in window:
        return None
    centre, width = (float(np.ravel(values)[0]) for values in window)  # the first of several
    function = tags.get("VOILUTFunction") or "LINEAR"
    if function == "LINEAR":
        centre -= 0.5
        width -= 1
    if width <= 0:
        return None
    if function == "SIGMOID":
        return lambda values: 127.5 * (1 + np.tanh(2 * (values - centre) / width))
    return linear_curve((centre - width / 2, centre + width / 2))


def _lookup_table_curve(lut: Any, signed: bool | None) -> Curve:
    """Build a curve that interpolates a DICOM lookup table.

    Args:
        lut: One item of a VOILUTSequence.
        signed: Whether the table's first input is a signed number, or None to trust pydicom.
    """
    count, first, bits = lut.LUTDescriptor
    table = lut.LUTData
    if signed is not None:  # C.11.2.1.1. pydicom goes by the stored values' sign instead
        first = int(np.array(first).astype(np.int16 if signed else np.uint16))
    inputs = np.arange(count or 2**16) + first
    if isinstance(table, bytes):
        order = ">" if lut.original_encoding[1] is False else "<"
        table = np.frombuffer(table, f"{order}u{len(table) // len(inputs)}", len(inputs))
    levels = linear_curve((0, 2**bits - 1))(np.asarray(table))
    return lambda values: np.interp(values, inputs, levels)
