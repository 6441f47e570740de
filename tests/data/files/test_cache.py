import os
import shutil

import numpy as np
import pytest

from fednas.data.files.cache import cached_pixels, file_stamp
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


@pytest.mark.parametrize("suffix", [".npy", ".notes"])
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
        (".notes", lambda content: content[::-1]),
    ],
)
def test_a_damaged_file_of_the_right_length_is_made_again(suffix, damage):
    first = cached()
    path = first.path.with_suffix(suffix)
    before = path.stat()
    path.write_bytes(damage(path.read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached() == first
    assert (first.open() == IMAGES).all()


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_decoding_leaves_nothing(empty_cache, error):
    def interrupted():
        yield IMAGES[0]
        raise error

    with pytest.raises(error):
        cached(decode=interrupted)
    assert {path.suffix for path in empty_cache.iterdir()} <= {".lock"}
    assert (cached().open() == IMAGES).all()


def test_a_cache_too_large_for_the_disk_is_refused_at_once(tmp_path):
    images = 2 * shutil.disk_usage(tmp_path).total // 1000
    with pytest.raises(FedNASError, match="set FEDNAS_CACHE to another folder"):
        cached_pixels("test", None, (images, 1, 10, 100), lambda: map(pytest.fail, ["decoded"]))


def test_a_stamp_changes_with_its_file(tmp_path):
    path = tmp_path / "image"
    stamps = [file_stamp(path), file_stamp(write(path, "a")), file_stamp(write(path, "ab"))]
    os.utime(path, (1, 1))
    assert len({*stamps, file_stamp(path), file_stamp(path)}) == 4
