"""Images of high bit depth: one scale for a dataset, and what a file says of its own pixels."""

import re
import struct

import numpy as np
import pytest

from fednas.data.files import image_files
from fednas.data.files.decode import decode
from fednas.data.files.scale import Decoding
from fednas.data.folder import Folder
from fednas.errors import FedNASError
from tests.data.files.test_decode import RAMP, png
from tests.data.samples import noise, save, write

STEPS = np.arange(64).reshape(8, 8)


def load(root, *arrays, suffix="tif", **options):
    for number, values in enumerate(arrays):
        save(root / "data" / f"{number:02}" / f"scan.{suffix}", values)
    return Folder(name="folder", root=str(root / "data"), image_size=8, **options).load()


def assert_levels(images, expected):
    assert np.abs(images.pixels.open()[:, 0] - np.clip(expected, 0, 255)).max() < 0.51


@pytest.mark.parametrize(
    ("dtype", "darker", "brighter", "scale"),
    [
        ("u2", (0, 4000), (0, 60000), (0, 65535)),
        ("u2", (0, 200), (0, 4000), (0, 4095)),
        ("f4", (0, 3), (0, 200), (0, 255)),
        ("i4", (0, 1000), (-1000, 3000), (-1000, 3000)),
    ],
)
def test_a_dark_image_stays_darker_than_its_neighbours(tmp_path, dtype, darker, brighter, scale):
    arrays = np.array([low + RAMP * (high - low) for low, high in (darker, brighter)]).astype(dtype)
    images = load(tmp_path, *arrays)
    assert images.pixels.decoding == Decoding(4, scale=scale, fit="stretch")
    assert_levels(images, (arrays.astype(float) - scale[0]) / (scale[1] - scale[0]) * 255)


def test_each_decoding_has_its_own_place_in_the_cache(tmp_path, monkeypatch):
    arrays = [(value * (1 + STEPS / 64)).astype(np.uint16) for value in (1028, 32768)]
    old, new = load(tmp_path, *arrays, decoding=1), load(tmp_path)
    assert old.pixels.open()[:, 0, 0, 0].tolist() == [64, 128]
    assert new.pixels.open()[:, 0, 0, 0].tolist() == [4, 128]
    for name in ("decode", "measure_extent"):
        monkeypatch.setattr(image_files, name, pytest.fail)
    assert (load(tmp_path, decoding=1).pixels, load(tmp_path).pixels) == (old.pixels, new.pixels)


def test_lost_contrast_is_named_with_a_window_that_brings_it_back(tmp_path):
    tissues = [(32768 + 35 * number + STEPS % 10).astype(np.uint16) for number in range(3)]
    tissues[0][0, 0], tissues[1][0, 0] = 0, 65535  # a background, and a hot pixel
    (warning,) = load(tmp_path, *tissues, decoding=2).warnings
    for _ in ("decoded", "from the cache"):
        with pytest.raises(FedNASError, match=re.escape(warning)):
            load(tmp_path)
    low, high = map(float, re.search(r"dataset\.window=\[(.*),(.*)\]", warning).groups())
    assert 32768 <= low < 32790 < 32830 < high <= 32847
    images = load(tmp_path, window=(low, high))
    assert_levels(images, (np.array(tissues) - low) / (high - low) * 255)
    assert images.warnings == ()
    with pytest.raises(FedNASError, match="lose their contrast"):
        load(tmp_path, window=(0, 100))


def test_images_in_another_unit_are_counted(tmp_path):
    with pytest.raises(FedNASError, match="1 of the 3 images lose their contrast"):
        load(tmp_path, *[(RAMP * most).astype("f4") for most in (1, 5e4, 6e4)])


def test_a_window_must_make_sense_and_be_of_use(tmp_path):
    with pytest.raises(FedNASError, match="are for images of more than 8 bits"):
        load(tmp_path, noise(0), noise(1), window=(0, 9))
    with pytest.raises(ValueError, match="low below high"):
        load(tmp_path, window=(9, 0))
    with pytest.raises(ValueError, match="both set the scale"):
        load(tmp_path, window=(0, 9), bits=12)


def tiff(content, bits, photometric=1, sample_format=1):
    """8×8 grey pixels in one strip."""
    tags = {256: 8, 257: 8, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 8}
    tags |= {279: len(content), 339: sample_format}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    head = struct.pack("<4sI", b"II*\0", 8 + len(content))
    return head + content + struct.pack("<H", len(tags)) + entries + bytes(4)


def packed(values):
    return bytes.fromhex("".join(f"{value:03x}" for value in values.flat))


WIDE = (0, 65535)
WITH_ALPHA = np.stack([STEPS * 16, np.full((8, 8), 65535)], -1).astype(">u2")
STATED = {
    "white is zero": (tiff((STEPS * 1028).astype("<u2").tobytes(), 16, 0), WIDE, 255 - STEPS * 4),
    "12 bits": (tiff(packed(STEPS * 65), 12), WIDE, STEPS * 255 / 63),
    "signed bytes": (tiff((STEPS - 32).astype("i1").tobytes(), 8, 1, 2), (-32, 223), STEPS),
    "unsigned": (tiff((STEPS << 26).astype("<u4").tobytes(), 32), (0, 255 << 26), STEPS),
    "maxval": (b"P5 8 8 1020\n" + STEPS.astype(">u2").tobytes(), WIDE, STEPS / 4),
    "grey and alpha": (png(8, 8, 16, 4, [row.tobytes() for row in WITH_ALPHA]), (0, 4080), STEPS),
}


@pytest.mark.parametrize("kind", STATED)
def test_what_a_file_says_of_its_pixels_is_honoured(tmp_path, kind):
    content, scale, expected = STATED[kind]
    pixels, _ = decode(write(tmp_path / "a", content), (8, 8), decoding=Decoding(2, scale=scale))
    assert np.abs(pixels - expected).max() < 0.51


def test_pixels_without_a_value_take_no_part_in_the_scale(tmp_path):
    values = np.where(STEPS < 3, -9999, RAMP).astype("f4")
    save(tmp_path / "data/a/1.tif", values, tiffinfo={42113: "-9999"})
    images = load(tmp_path, np.where(STEPS < 3, np.nan, 1 - RAMP).astype("f4"))
    assert_levels(images, np.where(STEPS < 3, 0, np.array([1 - RAMP, RAMP]) * 255))


def test_a_transparent_grey_value_is_white(tmp_path):
    path = save(tmp_path / "a.png", (STEPS * 257).astype("u2"), transparency=257)
    pixels, _ = decode(path, (8, 8), decoding=Decoding(2, scale=WIDE))
    assert (pixels == np.where(STEPS == 1, 255, STEPS)).all()
