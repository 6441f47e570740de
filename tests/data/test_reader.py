import numpy as np
import pytest
from sklearn.datasets import load_digits

from fednas.data.digits import Digits
from fednas.errors import FedNASError

LABELS = np.repeat([0, 1, 2], [600, 390, 10])


def test_digits_are_scikit_learns():
    images, original = Digits(image_size=8).read(), load_digits()
    assert np.abs(images.pixels.open()[:, 0] / 255 * 16 - original.images).max() < 0.04
    assert images.train.labels.tolist() == original.target.tolist()
    assert not len(images.test)


def test_a_size_may_be_oblong():
    images = Digits(image_size=(9, 14), limit=20).read()
    assert images.pixels.open().shape[1:] == (1, 9, 14)
    assert np.bincount(images.train.labels).tolist() == [2] * 10


def test_a_limit_keeps_the_classes_in_proportion_and_loses_none():
    def counts(limit):
        return np.bincount(LABELS[Digits(image_size=8, limit=limit).within_limit(LABELS)]).tolist()

    assert [counts(limit) for limit in (3, 100, 5000)] == [[1, 1, 1], [60, 39, 1], [600, 390, 10]]
    with pytest.raises(FedNASError, match="Use at least 3"):
        counts(2)


def test_a_limit_keeps_the_owners_in_proportion():
    owners = np.array(list("aaab") * 250, dtype=object)
    kept = Digits(image_size=8, limit=40).within_limit(LABELS, owners)
    assert sorted(owners[kept]) == ["a"] * 30 + ["b"] * 10


def test_a_root_must_be_given_must_exist_and_must_be_of_use(tmp_path):
    with pytest.raises(FedNASError, match=r"needs dataset\.root=PATH"):
        Digits(image_size=8).existing_root()
    with pytest.raises(FedNASError, match="does not exist"):
        Digits(image_size=8, root=str(tmp_path / "absent")).existing_root()
    with pytest.raises(FedNASError, match=r"reads no dataset\.root"):
        Digits(image_size=8, root=str(tmp_path)).read()
