"""A DICOM file's first frame, through the steps of the standard's part 3, section C.11."""

import warnings
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from PIL import Image

from fednas.data.files.scale import Curve, Deep, linear
from fednas.errors import FedNASError

SUFFIXES = frozenset({".dcm", ".dicom"})
PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")

# It warns of every tag that bends the standard, and few of those bear on the pixels.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.(valuerep|charset)")


def read_header(file: IO[bytes]) -> Any:
    """All of the file, with its pixels still encoded."""
    if find_spec("pydicom") is None:
        raise FedNASError(
            "There are DICOM files, which need an optional install: pip install pydicom"
        )
    import pydicom

    header = pydicom.dcmread(file, force=True)  # old files lack the preamble
    if not any(name in header for name in PIXELS):
        raise ValueError("it is damaged, or a DICOM file that holds no image")
    if "TransferSyntaxUID" not in header.file_meta:
        header.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    syntax = header.file_meta.TransferSyntaxUID
    if not pydicom.pixels.get_decoder(syntax).is_available:
        raise FedNASError(
            f"Some DICOM files are stored as {syntax.name}, for which pydicom needs a decoder. "
            "Run: pip install python-gdcm"
        )
    return header


def first_frame(header: Any) -> Deep | Image.Image:
    """Grey values in the file's own units, such as Hounsfield's. Colours are final."""
    from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

    stored, kind = pixel_array(header, index=0), header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(stored, header)[..., :3]
        return _in_colour(colours, 8 * colours.itemsize)
    if stored.ndim == 3:  # pydicom has turned YBR into RGB
        return _in_colour(stored, header.BitsStored)
    values = apply_modality_lut(stored, _part(header, "PixelValueTransformationSequence"))
    curve = _own_curve(_part(header, "FrameVOILUTSequence"))
    if curve is None and stored.dtype == np.uint8 and np.array_equal(values, stored):
        curve = linear((0, 2**header.BitsStored - 1))
    if isinstance(padding := header.get("PixelPaddingValue"), int):
        ends = np.array([padding, header.get("PixelPaddingRangeLimit", padding)])
        low, high = np.sort(ends.astype(stored.dtype))  # writers mix up signed and unsigned
        values = np.where((low <= stored) & (stored <= high), np.nan, values)
    inverted = kind == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    return Deep(values, stored.dtype.kind == "f", curve, inverted)


def _in_colour(values: np.ndarray, bits: int) -> Image.Image:
    return Image.fromarray(linear((0, 2**bits - 1))(values).clip(0, 255).round().astype(np.uint8))


def _part(header: Any, name: str) -> Any:
    """A file of many frames keeps its rescaling and window in a sequence of this name."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if header.get(groups) and (found := header.get(groups)[0].get(name)):
            return found[0]
    return header


def _own_curve(part: Any) -> Curve | None:
    """pydicom's windowing ends in a range that varies with the file, so the formulas are here."""
    if part.get("VOILUTSequence"):
        return _looked_up(part.VOILUTSequence[0])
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


def _looked_up(item: Any) -> Curve:
    (count, first, bits), table = item.LUTDescriptor, item.LUTData
    inputs = np.arange(count or 2**16) + first
    if isinstance(table, bytes):
        order = ">" if item.original_encoding[1] is False else "<"
        table = np.frombuffer(table, f"{order}u{len(table) // len(inputs)}", len(inputs))
    levels = linear((0, 2**bits - 1))(np.asarray(table))
    return lambda values: np.interp(values, inputs, levels)
