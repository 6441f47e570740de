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
