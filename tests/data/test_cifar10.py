import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import CIFAR10

from fednas import heartbeat
from fednas.data.cifar10 import BATCHES, CLASSES, Cifar10
from fednas.data.files import download, progress
from fednas.errors import FedNASError
from tests.data.samples import hosted_cifar, write

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3, 32, 32), dtype=np.uint8)
LABELS = list(range(10))


def read(root, **options):
    return Cifar10(root=root and str(root), **{"image_size": 32} | options).read()


def python_batches(keys=("data", "labels")):
    return {
        f"cifar-10-batches-py/{name}": pickle.dumps(
            dict(zip(keys, (pixels.reshape(10, -1), LABELS), strict=True)), protocol=2
        )
        for name, pixels in zip(BATCHES, PIXELS, strict=True)
    }


def binary_batches():
    return {
        f"{name}.bin": b"".join(bytes([label]) + pixels[label].tobytes() for label in LABELS)
        for name, pixels in zip(BATCHES, PIXELS, strict=True)
    }


def saved(root, files):
    for name, content in files.items():
        write(root / name, content)
    return root


def assert_is_the_sample(images):
    assert (images.pixels.open() == PIXELS.reshape(60, 3, 32, 32)).all()
    assert (images.train.labels.tolist(), images.test.labels.tolist()) == (LABELS * 5, LABELS)
    assert images.test.rows.tolist() == list(range(50, 60))


@pytest.mark.parametrize(
    "files", [python_batches(), python_batches((b"data", b"labels")), binary_batches()]
)
def test_official_batches(tmp_path, files):
    assert_is_the_sample(read(saved(tmp_path / "data", files)))


def test_a_limit_spares_the_test_set(tmp_path):
    images = read(saved(tmp_path / "data", binary_batches()), limit=20, image_size=16)
    assert (np.bincount(images.train.labels).tolist(), len(images.test)) == ([2] * 10, 10)
    assert images.pixels.open().shape == (60, 3, 16, 16)


def test_image_folders(tmp_path):
    for split, pixels in zip(("train", "test"), PIXELS, strict=False):
        for name, image in zip(CLASSES, pixels, strict=True):
            write(tmp_path / split / name / "._0.png", "hidden")
            Image.fromarray(image.transpose(1, 2, 0)).save(tmp_path / split / name / "0.PNG")
    images = read(tmp_path)
    assert (images.pixels.open() == PIXELS[:2].reshape(20, 3, 32, 32)).all()
    assert images.train.labels.tolist() == images.test.labels.tolist() == LABELS
    (tmp_path / "test/frog/0.PNG").unlink()
    with pytest.raises(FedNASError, match="frog holds no images"):
        read(tmp_path)


def test_faulty_copies_are_explained(tmp_path):
    with pytest.raises(FedNASError, match="holds no CIFAR-10"):
        read(tmp_path)
    root = saved(tmp_path, binary_batches())
    for content in (bytes(100), bytes([10]) * 3073):
        write(root / "data_batch_3.bin", content)
        with pytest.raises(FedNASError, match=r"data_batch_3\.bin.*Unpack"):
            read(root)


def test_a_batch_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path / "data_batch_1", pickle.dumps(MakesAFolder()))
    with pytest.raises(FedNASError, match="it asks to run"):
        read(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def host(monkeypatch):
    """A server in the place of the real host, with checksums to match."""
    files = python_batches()
    files["cifar-10-batches-py/batches.meta"] = pickle.dumps({"label_names": CLASSES})
    with hosted_cifar(CIFAR10, files, monkeypatch) as server:
        yield server


@pytest.mark.parametrize("mishap", [503, "drop whole", "garble", "stall"])
def test_a_download_may_fail_and_then_happens_once(host, mishap, monkeypatch):
    host.mishap = lambda path, start: mishap
    with monkeypatch.context() as patch:
        patch.setattr(download, "SILENT_SECONDS", 0.05 if mishap == "stall" else 60)
        with pytest.raises(FedNASError, match=r"Could not download .*dataset\.root=PATH"):
            read(None)
    host.sent.clear()
    host.mishap = lambda path, start: None if host.sent else "drop"
    assert_is_the_sample(read(None))
    host.sent.clear()
    assert_is_the_sample(read(None))
    assert not host.sent


def test_a_later_command_goes_on_where_the_download_was_cut(host):
    whole = len(host.files["/cifar.tar.gz"])
    host.mishap = lambda path, start: 503 if start else "drop"
    with pytest.raises(FedNASError, match="What has arrived is kept"):
        read(None)
    host.mishap = lambda path, start: None
    assert_is_the_sample(read(None))
    assert whole <= sum(count for _, count in host.sent) < whole + download.CHUNK_BYTES


def test_cuts_use_up_no_tries_while_bytes_arrive(host, monkeypatch):
    monkeypatch.setattr(download, "CHUNK_BYTES", 64)
    host.mishap = lambda path, start: "drop" if len(host.sent) <= download.TRIES else None
    assert_is_the_sample(read(None))
    assert sum(count for _, count in host.sent) < 1.01 * len(host.files["/cifar.tar.gz"])


@pytest.mark.parametrize("left", ["all", "too much", "wrong bytes", "no ranges"])
def test_whatever_an_earlier_command_left_ends_in_the_right_file(host, empty_cache, left):
    whole = host.files["/cifar.tar.gz"]
    content = {"all": whole, "too much": whole + b"?", "wrong bytes": b"?"}.get(left, whole[:99])
    write(empty_cache / "cifar10" / f"{CIFAR10.filename}.partial", content)
    host.mishap = lambda path, start: "whole" if left == "no ranges" else None
    assert_is_the_sample(read(None))
    assert bool(host.sent) == (left != "all")


def test_a_download_tells_its_bytes_and_rate(monkeypatch):
    clock = iter([10.0, 12.0])
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    for _ in progress.with_byte_progress([bytes(500_000)], 1_000_000, 170_000_000, "Downloading"):
        describe, _ = heartbeat._activities[-1]
        assert describe() == "Downloading: 1.5 MB of 170 MB, at 250 KB/s"


def test_a_mirror_takes_the_place_of_the_official_host(host):
    host.files["/mirror.tgz"] = host.files.pop("/cifar.tar.gz")
    assert_is_the_sample(Cifar10(image_size=32, url=f"{host.url}/mirror.tgz").read())
    with pytest.raises(ValueError, match=r"a copy on disk is dataset\.root"):
        Cifar10(image_size=32, url="cifar.tar.gz")
    with pytest.raises(FedNASError, match=r"Remove dataset\.url"):
        read("copy", url=f"{host.url}/mirror.tgz")
