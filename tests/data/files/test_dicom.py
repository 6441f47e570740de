import struct
import tracemalloc

import numpy as np
import pytest

from fednas.data.files import dicom
from fednas.data.files.decode import Unreadable, decode, read_image
from fednas.data.files.scale import Decoding
from fednas.data.folder import Folder
from fednas.errors import FedNASError
from tests.data.samples import noise, save, write_dicom

STORED = (np.arange(64).reshape(8, 8) * 32).astype(np.int16)
CT = {"RescaleSlope": 2, "RescaleIntercept": -1024}
UNITS = STORED * 2 - 1024
WINDOW = {"WindowCenter": [40, 900], "WindowWidth": [400, 10]}
INVERSE = {"PresentationLUTShape": "INVERSE"}


def windowed(values, centre, width):
    """The standard's part 3, C.11.2.1.2.1."""
    return np.clip(((values - (centre - 0.5)) / (width - 1) + 0.5) * 255, 0, 255)


def item(**tags):
    from pydicom import Dataset

    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


def assert_close(pixels, expected):
    assert np.abs(pixels - expected).max() < 0.51


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (CT | WINDOW, windowed(UNITS, 40, 400)),
        (CT | WINDOW | {"kind": "MONOCHROME1"}, 255 - windowed(UNITS, 40, 400)),
        (CT | WINDOW | INVERSE, 255 - windowed(UNITS, 40, 400)),
        (CT | WINDOW | INVERSE | {"kind": "MONOCHROME1"}, 255 - windowed(UNITS, 40, 400)),  # once
        (CT | WINDOW | {"VOILUTFunction": "SIGMOID"}, 255 / (1 + np.exp((40 - UNITS) / 100))),
        (CT, (UNITS + 1024) / 4032 * 255),
    ],
)
def test_rescaling_window_and_inversion(tmp_path, tags, expected):
    assert_close(read_image(write_dicom(tmp_path / "a", STORED, **tags), (8, 8)), expected)


def test_the_first_of_many_frames_has_its_own_rescaling_and_window(tmp_path):
    path = write_dicom(
        tmp_path / "a",
        np.stack([STORED, STORED * 0]),
        SharedFunctionalGroupsSequence=item(PixelValueTransformationSequence=item(**CT)),
        PerFrameFunctionalGroupsSequence=item(FrameVOILUTSequence=item(**WINDOW)),
    )
    assert_close(read_image(path, (8, 8)), windowed(UNITS, 40, 400))


def test_a_lookup_table_goes_before_the_window(tmp_path):
    (table,) = item()
    table.add_new("LUTDescriptor", "US", [1024, 64, 10])
    table.add_new("LUTData", "OW", np.arange(1023, -1, -1).astype("<u2").tobytes())
    path = write_dicom(tmp_path / "a", STORED, VOILUTSequence=[table], **WINDOW)
    assert_close(read_image(path, (8, 8)), 255 - np.clip(STORED - 64, 0, 1023) / 1023 * 255)


def test_the_users_window_overrules_the_files_own(tmp_path):
    path = write_dicom(tmp_path / "a", STORED, **CT, **WINDOW)
    pixels, _ = decode(path, (8, 8), decoding=Decoding(2, window=(-1000, 1000)))
    assert_close(pixels, np.clip((UNITS + 1000) / 2000 * 255, 0, 255))


def test_a_folder_of_scans_shares_one_scale_that_padding_does_not_stretch(tmp_path):
    root, padded = tmp_path / "data", np.where(STORED == 64, -2000, STORED // 2).astype(np.int16)
    write_dicom(root / "a/IM0001", STORED, **CT)
    path = write_dicom(root / "b/1.2.840.5", padded, **CT)
    import pydicom

    scan = pydicom.dcmread(path)
    scan.add_new("PixelPaddingValue", "SS", -2000)
    scan.save_as(path)
    write_dicom(root / "b/converted.dcm", STORED)
    save(root / "b/converted.png", noise(0))
    images = Folder(root=str(root), image_size=8).read()
    assert images.pixels.decoding.scale == (-1024, 3008)
    assert len(images.train) == 3
    assert_close(images.pixels.open()[1], np.clip(padded, 0, None) / 2016 * 255)


def test_what_is_not_installed_is_never_skipped_as_damage(tmp_path, monkeypatch):
    for name in "ab":
        write_dicom(tmp_path / "data" / name / "1.dcm", STORED)
    monkeypatch.setattr(dicom, "find_spec", lambda name: None)
    with pytest.raises(FedNASError, match=r"^There are DICOM files.*pip install pydicom"):
        Folder(root=str(tmp_path / "data"), image_size=8, skip_bad=True).read()


def levels(path, version=3, **options):
    return decode(path, (8, 8), decoding=Decoding(version, **options)).pixels


def rewritten(path, syntax, **tags):
    import pydicom

    scan = pydicom.Dataset(pydicom.dcmread(path))
    scan.file_meta = pydicom.dataset.FileMetaDataset()
    scan.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    for name, (kind, value) in tags.items():
        scan.add_new(name, kind, value)
    pydicom.dcmwrite(path, scan, enforce_file_format=True)
    return path


@pytest.mark.parametrize(
    ("syntax", "entries", "bits", "released"),
    [
        ("ExplicitVRLittleEndian", (np.arange(256) * 257).astype("<u2"), 16, 252),
        ("ExplicitVRBigEndian", (np.arange(256) * 256 + 128).astype(">u2"), 16, 128),
        ("ExplicitVRLittleEndian", np.arange(256).astype("<u2"), 8, 1),
    ],
)
def test_a_palette_gives_its_ramp_in_any_byte_order(tmp_path, syntax, entries, bits, released):
    ramp, tags = (STORED // 8).astype(np.uint8), {}
    for colour in ("Red", "Green", "Blue"):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = "US", [256, 0, bits]
        tags[f"{colour}PaletteColorLookupTableData"] = "OW", entries.tobytes()
    path = rewritten(write_dicom(tmp_path / "a", ramp, "PALETTE COLOR"), syntax, **tags)
    assert_close(levels(path), ramp)
    assert levels(path, 2).max() == released  # as a stored model was trained


def test_a_lookup_tables_first_value_is_signed_after_rescaling(tmp_path):
    (table,) = item()
    table.add_new("LUTDescriptor", "US", [4096, 2**16 - 1024, 12])
    table.add_new("LUTData", "OW", np.arange(4096).astype("<u2").tobytes())
    path = write_dicom(tmp_path / "a", STORED.astype(np.uint16), VOILUTSequence=[table], **CT)
    assert_close(levels(rewritten(path, "ImplicitVRLittleEndian")), (UNITS + 1024) / 4095 * 255)
    assert not levels(path, 2).any()


def test_an_empty_slope_is_none_and_the_stored_bits_give_the_range(tmp_path):
    stored, tags = STORED.astype(np.uint16) // 2, {"RescaleSlope": None, "RescaleIntercept": None}
    path = write_dicom(tmp_path / "a", stored, BitsStored=10, HighBit=9, **tags)
    assert_close(levels(path), stored / 1023 * 255)
    assert_close(levels(path, bits=11), stored / 2047 * 255)


@pytest.mark.parametrize(
    ("syntax", "name"), [("HTJ2K", "openjpeg"), ("JPEGExtended12Bit", "libjpeg")]
)
def test_the_decoder_that_fits_is_advised(tmp_path, syntax, name):
    import pydicom

    if "pylibjpeg" in pydicom.pixels.get_decoder(getattr(pydicom.uid, syntax)).available_plugins:
        pytest.skip("the decoder is installed")
    path = write_dicom(tmp_path / "a", STORED, BitsStored=12)
    rewritten(path, syntax, PixelData=("OB", pydicom.encaps.encapsulate([b"\xff\xd8"])))
    with pytest.raises(FedNASError, match=f"^Some DICOM.*pip install pylibjpeg pylibjpeg-{name}$"):
        levels(path)


def test_a_false_length_takes_no_memory(tmp_path):
    path = write_dicom(tmp_path / "a", STORED, EncapsulatedDocument=b"12345678")
    path.write_bytes(
        path.read_bytes().replace(b"\x08\0\0\x001234", struct.pack("<I", 2**31) + b"1234")
    )
    tracemalloc.start()
    try:
        with pytest.raises(Unreadable, match="it is damaged"):
            levels(path)
        assert tracemalloc.get_traced_memory()[1] < 1e8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("tags", [{"WindowCenter": 9000, "WindowWidth": 9}, {"RescaleSlope": 0}])
def test_a_set_that_decodes_to_blanks_is_refused(tmp_path, tags):
    for number, name in enumerate("ab"):
        write_dicom(tmp_path / "data" / name / "1.dcm", STORED + number, **CT | tags)
    with pytest.raises(FedNASError, match=r"(lose their contrast|are blank).*dataset\.window"):
        Folder(root=str(tmp_path / "data"), image_size=8).load()


def test_one_real_scan_in_five_encodings(real_data):
    files = sorted((real_data / "dicom").glob("MR_small*.dcm"))
    content = files[0].read_bytes()
    start = content.index(b"\xe0\x7f\x10\x00OW") + 12
    stored = np.frombuffer(content, "<i2", 64 * 64, start).reshape(64, 64)
    assert len(files) == 5
    for file in files:
        assert_close(read_image(file, (64, 64)), windowed(stored, 600, 1600))


def test_real_files_in_colour_and_without_pixels(real_data):
    folder = real_data / "dicom"
    rgb = read_image(folder / "SC_rgb_rle.dcm", (100, 100)).astype(int)
    assert [rgb[:, row, 50].tolist() for row in (5, 25, 45)] == (255 * np.eye(3)).tolist()
    ybr = read_image(folder / "SC_ybr_full_422_uncompressed.dcm", (100, 100))
    assert np.abs(ybr - rgb).max() <= 6
    palette = read_image(folder / "examples_palette.dcm", (350, 800)).astype(int)
    assert palette.max() > 250
    assert np.ptp(palette, axis=0).max() > 50
    with pytest.raises(Unreadable, match="holds no image"):
        read_image(folder / "rtplan.dcm", (8, 8))
