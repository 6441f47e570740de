import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fednas.data.files.decode import read_image, resized
from fednas.errors import FedNASError
from tests.data.samples import encoded, noise, write

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


@pytest.fixture
def reread(tmp_path):
    def reread(image, name="image.png", size=(8, 8), bits=None, **options):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(tmp_path / name, **options)
        pixels = read_image(tmp_path / name, size, bits)
        assert (pixels.shape, pixels.dtype) == ((3, *size), np.uint8)
        return pixels.transpose(1, 2, 0).astype(int)

    return reread


def png(width, height, depth, colour, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("name", ["a.png", "a.BMP", "a.tiff", "a.ppm", "a.jp2"])
def test_lossless_formats_come_back_exactly(reread, name):
    assert (reread(noise(0), name) == noise(0)).all()


@pytest.mark.parametrize(
    ("mode", "colour", "name", "seen"),
    [
        ("L", 77, "a.png", (77, 77, 77)),
        ("1", 1, "a.png", (255, 255, 255)),
        ("LA", (77, 255), "a.png", (77, 77, 77)),
        ("RGBA", (200, 100, 0, 255), "a.png", (200, 100, 0)),
        ("RGBA", (200, 100, 0, 0), "a.png", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 51), "a.png", (204, 204, 204)),
        ("P", (200, 100, 0), "a.gif", (200, 100, 0)),
        ("CMYK", (255, 0, 255, 0), "a.jpg", (0, 255, 0)),
        ("CMYK", (0, 0, 0, 255), "a.tif", (0, 0, 0)),
        ("RGB", (200, 100, 0), "a.webp", (200, 100, 0)),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(reread, mode, colour, name, seen):
    assert np.abs(reread(Image.new(mode, (30, 17), colour), name) - seen).max() <= 2


def test_a_transparent_palette_entry_is_white(reread):
    assert (reread(Image.new("P", (8, 8), (200, 100, 0)), transparency=0) == 255).all()


@pytest.mark.parametrize(
    ("dtype", "low", "high", "name"),
    [
        ("<u2", 0, 65535, "a.png"),
        ("<u2", 0, 4095, "a.png"),
        (">u2", 0, 4095, "a.tif"),
        ("<u2", 0, 4095, "a.pgm"),
        ("<i4", -1024, 3071, "a.tif"),
        ("<f4", 0, 1, "a.tif"),
        ("<f4", 0, 255, "a.tif"),
    ],
)
def test_high_depth_grey_spans_black_to_white(reread, dtype, low, high, name):
    pixels = reread((low + RAMP * (high - low)).astype(dtype), name)
    assert np.abs(pixels - 255 * RAMP[..., None]).max() < 0.6


def test_high_depth_images_keep_their_brightness_and_bits_settles_a_dark_one(reread):
    dark = np.full((8, 8), 1028, np.uint16)
    assert [reread(dark, bits=bits).max() for bits in (None, 16, 10)] == [64, 4, 255]
    assert reread(dark * 32).max() == 128


@pytest.mark.parametrize("brightest", [4095, 65535])
def test_high_depth_colour_keeps_both_bytes(tmp_path, brightest):
    values = np.round(noise(1) / 255 * brightest).astype(">u2")
    path = write(tmp_path / "a.png", png(8, 8, 16, 2, [row.tobytes() for row in values]))
    assert (read_image(path, (8, 8)).transpose(1, 2, 0) == noise(1)).all()


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(reread, name, orientation, turns):
    stored = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((8, 8))).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright = np.rot90(stored, turns)
    assert np.abs(reread(stored, name, upright.shape, exif=exif)[..., 0] - upright).max() <= 2


def test_a_wide_image_is_cropped_about_its_centre(reread):
    wide = np.zeros((400, 1600), np.uint8)
    wide[:, 500:1100] = 200
    assert np.abs(reread(wide, "a.jpg") - 200).max() <= 2


def test_arrays_are_resized_plane_by_plane():
    planes = np.stack([np.full((4, 4), value, np.uint8) for value in (1, 2, 3)])
    assert (resized(planes, (9, 12)) == np.full((3, 9, 12), [[[1]], [[2]], [[3]]])).all()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "it is missing"),
        (b"", "damaged or in another format"),
        (encoded(0, "JPEG", side=64)[:-500], "truncated"),
        (bytes(128) + b"DICM", "holds no image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "another format"),
        (png(13_100, 13_100, 8, 2, []), "more than 170,000,000 pixels"),
        (png(90_000, 90_000, 8, 2, []), "more than 170,000,000 pixels"),
    ],
    ids=["missing", "empty", "cut", "dicom", "postscript", "large", "huge"],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, reason):
    if content is not None:
        write(tmp_path / "bad.jpg", content)
    with pytest.raises(FedNASError, match=f"bad.jpg: .*{reason}"):
        read_image(tmp_path / "bad.jpg", (8, 8))


@settings(max_examples=80)
@given(st.sampled_from(["PNG", "JPEG", "TIFF", "GIF"]), st.integers(0, 190), st.binary(max_size=4))
@pytest.mark.filterwarnings("ignore:::PIL")
def test_a_damaged_file_gives_pixels_or_our_error(tmp_path, kind, place, junk):
    whole = encoded(0, kind)
    path = write(tmp_path / "a", whole[:place] + junk + whole[place + 2 :])
    with suppress(FedNASError):
        assert read_image(path, (8, 8)).shape == (3, 8, 8)
