import os
import shutil

import numpy as np
import pytest

from fednas.data.files import pixel_file
from fednas.data.files.cache import cached_pixels, cached_rows, file_stamps
from fednas.errors import FedNASError
from tests.data.samples import write

IMAGES = np.arange(24, dtype=np.uint8).reshape(3, 2, 2, 2)


def cached(key="key", decode=lambda: IMAGES):
    return cached_pixels("test", key, IMAGES.shape, decode)


def test_images_are_decoded_once():
    first = cached()
    assert cached(decode=pytest.fail) == first
    assert (first.open() == IMAGES).all()


def test_the_checksum_follows_the_content_and_not_the_key():
    assert cached("a").path != cached("b").path
    assert cached("a").sha256 == cached("b").sha256 != cached("c", lambda: IMAGES + 1).sha256


@pytest.mark.parametrize("suffix", [".npy", ".sha256"])
@pytest.mark.parametrize("kept", [0, -3])
def test_a_truncated_file_is_made_again(suffix, kept):
    first = cached()
    path = first.path.with_suffix(suffix)
    path.write_bytes(path.read_bytes()[:kept])
    assert cached() == first
    assert (first.open() == IMAGES).all()


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".npy", lambda content: content[:-5] + b"?" + content[-4:]),
        (".npy", lambda content: content.replace(b"False", b"True ")),  # the order of the axes
        (".sha256", lambda content: content[::-1]),
    ],
)
def test_a_damaged_file_of_the_right_length_is_made_again(suffix, damage, messages):
    first = cached()
    path = first.path.with_suffix(suffix)
    before = path.stat()
    path.write_bytes(damage(path.read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached() == first
    assert (first.open() == IMAGES).all()
    assert "is damaged" in messages[0]


def interrupt(after, error=KeyboardInterrupt):
    def interrupted():
        yield from IMAGES[:after]
        raise error

    with pytest.raises(error):
        cached(decode=interrupted)


def test_a_failed_decoding_leaves_nothing(empty_cache):
    interrupt(1, OSError)
    assert {path.suffix for path in empty_cache.iterdir()} <= {".lock"}
    assert (cached().open() == IMAGES).all()


@pytest.mark.parametrize(
    ("suffix", "damage", "start"),
    [
        (".partial", lambda content: content, 2),
        (".partial", lambda content: content + b"?" * 11, 2),  # killed after the last note
        (".partial", lambda content: content[:-1], 0),
        (".partial", lambda content: content[:-4] + bytes(4), 0),  # a power cut
        (".progress", lambda content: content[:9], 0),
    ],
)
def test_an_interrupted_decoding_continues_from_what_is_whole(empty_cache, suffix, damage, start):
    interrupt(2)
    (path,) = empty_cache.glob(f"*{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    asked = []
    pixels = cached_rows(
        "test", "key", IMAGES.shape, lambda r: asked.append(r) or IMAGES[r.start :]
    )
    assert asked == [range(start, 3)]
    unbroken = cached("another")
    assert (pixels.sha256, pixels.path.read_bytes()) == (
        unbroken.sha256,
        unbroken.path.read_bytes(),
    )
    assert {path.suffix for path in empty_cache.iterdir()} <= {".lock", ".npy", ".sha256"}


def test_progress_is_noted_on_the_way_for_a_process_that_is_killed(empty_cache, monkeypatch):
    def watched():
        yield from IMAGES[:2]
        (path,) = empty_cache.glob("*.partial")
        assert pixel_file.PartialPixels(path, IMAGES.shape).rows == 2
        yield IMAGES[2]

    monkeypatch.setattr(pixel_file, "SECONDS_BETWEEN_NOTES", -1)
    assert (cached(decode=watched).open() == IMAGES).all()


def test_a_cache_too_large_for_the_disk_is_refused_at_once(tmp_path):
    images = 2 * shutil.disk_usage(tmp_path).total // 1000
    with pytest.raises(FedNASError, match="set FEDNAS_CACHE to another folder"):
        cached_pixels("test", None, (images, 1, 10, 100), lambda: map(pytest.fail, ["decoded"]))


def test_a_stamp_changes_with_its_file(tmp_path):
    path = tmp_path / "image"
    stamps = [
        file_stamps([path]),
        file_stamps([write(path, "a")]),
        file_stamps([write(path, "ab")]),
    ]
    os.utime(path, (1, 1))
    stamps += [file_stamps([path]), file_stamps([path])]
    assert len({stamp for (stamp,) in stamps}) == 4
