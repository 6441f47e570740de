import pickle
import shutil

import numpy as np
import pytest
from torchvision.datasets import CIFAR100

from fednas.data.cifar100 import Cifar100
from fednas.errors import FedNASError
from tests import support
from tests.data.samples import hosted_cifar, save, write

NAMES = [f"kind_{number:02}" for number in range(100)]
PIXELS = np.random.default_rng(0).integers(256, size=(2, 100, 3, 32, 32), dtype=np.uint8)
LABELS = list(range(100))


def official_files():
    contents = {
        split: {"data": pixels.reshape(100, -1), "fine_labels": LABELS, "coarse_labels": [0] * 100}
        for split, pixels in zip(("train", "test"), PIXELS, strict=True)
    }
    contents["meta"] = {"fine_label_names": NAMES, "coarse_label_names": ["all"]}
    return {f"cifar-100-python/{name}": pickle.dumps(contents[name], 2) for name in contents}


def load(root):
    return Cifar100(name="cifar100", root=root and str(root), image_size=32).load()


def assert_is_the_sample(images):
    assert (images.pixels.open() == PIXELS.reshape(200, 3, 32, 32)).all()
    assert images.train.labels.tolist() == images.test.labels.tolist() == LABELS
    assert (images.classes, images.test.rows[0]) == (tuple(NAMES), 100)


def test_the_download_is_read_as_torchvision_reads_it_and_trains(monkeypatch, empty_cache, run):
    with hosted_cifar(CIFAR100, official_files(), monkeypatch):
        images = load(None)
    assert_is_the_sample(images)
    theirs = CIFAR100(empty_cache / "cifar100", train=False)
    assert np.array_equal(images.pixels.open()[100:], theirs.data.transpose(0, 3, 1, 2))
    quick = "baseline=fedavg", "model=cnn", "partition=iid", "rounds=1", "local_epochs=1"
    assert run("dataset=cifar100", "dataset.image_size=8", *quick).results["classes"] == NAMES


def test_an_unpacked_archive_and_its_faults(tmp_path):
    with pytest.raises(FedNASError, match="holds no CIFAR-100"):
        load(tmp_path)
    for name, content in official_files().items():
        write(tmp_path / name, content)
    assert_is_the_sample(load(tmp_path))
    assert_is_the_sample(load(tmp_path / "cifar-100-python"))
    write(tmp_path / "cifar-100-python/meta", "?")
    with pytest.raises(FedNASError, match=r"meta.*Unpack"):
        load(tmp_path)


def test_image_folders(tmp_path):
    for split, pixels in zip(("train", "test"), PIXELS, strict=True):
        for name, image in zip(NAMES, pixels, strict=True):
            save(tmp_path / split / name / "0.png", image.transpose(1, 2, 0))
    assert_is_the_sample(load(tmp_path))
    shutil.rmtree(tmp_path / "train" / NAMES[3])
    with pytest.raises(FedNASError, match="has 99 classes"):
        load(tmp_path)


@pytest.mark.parametrize("mode", ["global", "retrain", "personalized", "transfer"])
def test_it_takes_the_recipes_of_cifar10(mode):
    ten, hundred = (support.composed(f"dataset=cifar{n}", f"mode={mode}") for n in (10, 100))
    assert ten | {"dataset": None} == hundred | {"dataset": None}
