"""One frame of a DICOM file, through the steps of the standard's part 3, section C.11."""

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
from fednas.data.files.scale import Curve, Decoding, Raw, Version, linear
from fednas.errors import FedNASError

SUFFIXES = frozenset({".dcm", ".dicom"})
PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
DEFLATED = b"1.2.840.10008.1.2.1.99"  # the transfer syntax that compresses the whole file
# A file may inflate to the larger of so many bytes and so many times its size.
SMALL_BYTES, MOST_INFLATION = 100_000_000, 50
INFLATED_AT_ONCE = 2**13  # bytes of the file, which give at most 1,032 times as many

# It warns of every tag that bends the standard, and few of those bear on the pixels.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.(valuerep|charset)")


def _pydicom() -> Any:
    if find_spec("pydicom") is None:
        raise FedNASError(
            "There are DICOM files, which need an optional install: pip install pydicom"
        )
    import pydicom

    return pydicom


def patient(content: bytes, version: Version) -> str:
    _pydicom()
    with suppress(Exception):  # decoding will report a damaged file
        return str(without_pixels(content, version).get("PatientID") or "").strip()
    return ""


def without_pixels(content: bytes, version: Version) -> Any:
    """Parse the tags that come before a file's pixels."""
    return _parsed(content, version, stop_before_pixels=True)


def frame_count(header: Any) -> int:
    return max(1, int(header.get("NumberOfFrames") or 1))


def _parsed(content: bytes, version: Version, stop_before_pixels: bool = False) -> Any:
    pydicom = _pydicom()
    if version > 3 and DEFLATED in content:
        _refuse_huge_inflation(content)
    # From memory, since a file sets aside room for any length that it is asked for, however false.
    return pydicom.dcmread(io.BytesIO(content), stop_before_pixels=stop_before_pixels, force=True)


def _refuse_huge_inflation(content: bytes) -> None:
    """pydicom would inflate all of it at once, even for the header alone."""
    from pydicom.filereader import read_dataset, read_preamble

    file = io.BytesIO(content)
    read_preamble(file, force=True)
    # The file's own tags, and any of a network command, come first and are never compressed.
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    read_dataset(file, True, True, stop_when=lambda tag, *_: tag.group != 0)
    if meta.get("TransferSyntaxUID") != DEFLATED.decode():
        return
    limit, size = max(SMALL_BYTES, MOST_INFLATION * len(content)), 0
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (chunk := file.read(INFLATED_AT_ONCE)):
        size += len(inflater.decompress(chunk))
        if size > limit:
            raise ValueError(
                f"it inflates to more than {limit:,} bytes. If that is meant, save it uncompressed"
            )


def read(file: IO[bytes], version: Version) -> Any:
    """All of the file, with its pixels still encoded. Old files lack the preamble."""
    pydicom = _pydicom()
    header = _parsed(file.read(), version)
    if not any(name in header for name in PIXELS):
        raise ValueError("it is damaged, or a DICOM file that holds no image")
    if "TransferSyntaxUID" not in header.file_meta:
        header.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    syntax = header.file_meta.TransferSyntaxUID
    decoder = pydicom.pixels.get_decoder(syntax)
    # pylibjpeg alone reads every compression, and JPEG of 12 bits.
    lacking = "".join(each for each in decoder.missing_dependencies if each.startswith("pylibjpeg"))
    twelve = version > 2 and syntax == pydicom.uid.JPEGExtended12Bit and header.BitsStored > 8
    if not decoder.is_available or (twelve and lacking):
        raise FedNASError(
            f"Some DICOM files are stored as {syntax.name}, for which pydicom needs a decoder. "
            f"Run: pip install {' '.join(re.findall(r'([a-z-]+)>=', lacking))}"
        )
    return header


def chosen_frame(header: Any, decoding: Decoding) -> Raw | Image.Image:
    """Grey values in the file's own units, such as Hounsfield's. Colours are final."""
    from pydicom.pixels import apply_modality_lut, pixel_array

    index = 0 if decoding.frame is None else frame_index(decoding.frame, frame_count(header))
    stored, kind = pixel_array(header, index=index), header.PhotometricInterpretation
    mends = decoding.version > 2  # what pydicom misreads
    if kind == "PALETTE COLOR":
        return _from_palette(stored, header, mends)
    if stored.ndim == 3:  # pydicom has turned YBR into RGB
        return _in_colour(stored, header.BitsStored)
    rescaling = _part(header, "PixelValueTransformationSequence", index)
    for name, neutral in (("RescaleSlope", 1), ("RescaleIntercept", 0)):
        if mends and name in rescaling and rescaling.get(name) is None:
            setattr(rescaling, name, neutral)
    values, whole = apply_modality_lut(stored, rescaling), stored.dtype.kind != "f"
    signed = None
    if mends and whole:  # whether a rescaled value can be negative
        ends = np.array([-(stored.dtype.kind == "i"), 1]) * (2**header.BitsStored - 1)
        signed = apply_modality_lut(ends, rescaling).min() < 0
    curve = _own_curve(_part(header, "FrameVOILUTSequence", index), signed)
    # Writers give 16 bits to data of any depth, so only fewer say something.
    stated = mends and stored.dtype == np.uint16 and header.BitsStored < 16 and not decoding.bits
    if curve is None and (stored.dtype == np.uint8 or stated) and np.array_equal(values, stored):
        curve = linear((0, 2**header.BitsStored - 1))
    if isinstance(padding := header.get("PixelPaddingValue"), int):
        ends = np.array([padding, header.get("PixelPaddingRangeLimit", padding)])
        low, high = np.sort(ends.astype(stored.dtype))  # writers mix up signed and unsigned
        values = np.where((low <= stored) & (stored <= high), np.nan, values)
    inverted = kind == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    return Raw(values, not whole, curve, inverted)


def _from_palette(stored: np.ndarray, header: Any, mends: bool) -> Image.Image:
    for colour in (
        ("Red", "Green", "Blue") if mends and header.original_encoding[1] is False else ()
    ):
        if table := header.get(name := f"{colour}PaletteColorLookupTableData"):
            setattr(header, name, np.frombuffer(table, ">u2").astype("<u2").tobytes())
    colours = _pydicom().pixels.apply_color_lut(stored, header)[..., :3]
    padded = mends and header.RedPaletteColorLookupTableDescriptor[2] == 8 and colours.max() < 256
    return _in_colour(colours, 8 if padded else 8 * colours.itemsize)


def _in_colour(values: np.ndarray, bits: int) -> Image.Image:
    return Image.fromarray(linear((0, 2**bits - 1))(values).clip(0, 255).round().astype(np.uint8))


def _part(header: Any, name: str, frame: int) -> Any:
    """A file of many frames keeps its rescaling and window in a sequence of this name."""
    per_frame = header.get("PerFrameFunctionalGroupsSequence") or ()
    shared = header.get("SharedFunctionalGroupsSequence") or ()
    for groups in (*per_frame[frame : frame + 1], *shared[:1]):
        if groups.get(name):
            return groups.get(name)[0]
    return header


def _own_curve(part: Any, signed: bool | None) -> Curve | None:
    """pydicom's windowing ends in a range that varies with the file, so the formulas are here."""
    if part.get("VOILUTSequence"):
        return _looked_up(part.VOILUTSequence[0], signed)
    stated = part.get("WindowCenter"), part.get("WindowWidth")
    if None in stated:
        return None
    centre, width = (float(np.ravel(each)[0]) for each in stated)  # the first of several
    function = part.get("VOILUTFunction") or "LINEAR"
    if function == "LINEAR":
        centre, width = centre - 0.5, width - 1
    if width <= 0:
        return None
    if function == "SIGMOID":
        return lambda values: 127.5 * (1 + np.tanh(2 * (values - centre) / width))
    return linear((centre - width / 2, centre + width / 2))


def _looked_up(item: Any, signed: bool | None) -> Curve:
    (count, first, bits), table = item.LUTDescriptor, item.LUTData
    if signed is not None:  # C.11.2.1.1. pydicom goes by the stored values' sign instead
        first = int(np.array(first).astype(np.int16 if signed else np.uint16))
    inputs = np.arange(count or 2**16) + first
    if isinstance(table, bytes):
        order = ">" if item.original_encoding[1] is False else "<"
        table = np.frombuffer(table, f"{order}u{len(table) // len(inputs)}", len(inputs))
    levels = linear((0, 2**bits - 1))(np.asarray(table))
    return lambda values: np.interp(values, inputs, levels)
