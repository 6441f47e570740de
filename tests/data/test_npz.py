from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pytest

from fednas.data.npz import Npz
from fednas.errors import FedNASError
from tests.data.cases import loaded
from tests.data.samples import noise, write

X = np.stack([noise(number) for number in range(6)])
Y = np.array([0, 1, 10, 0, 1, 10])
PLANES = X.transpose(0, 3, 1, 2)


def load(tmp_path, arrays, **options):
    np.savez(tmp_path / "data.npz", **arrays)
    return Npz(root=str(tmp_path / "data.npz"), image_size=8, **options).load()


def held(images, split):
    shard = getattr(images, split)
    return images.pixels.open()[shard.rows], [images.classes[label] for label in shard.labels]


@pytest.mark.parametrize("names", [("{}_images", "{}_labels"), ("x_{}", "y_{}")])
def test_splits_in_the_arrays_names(tmp_path, names):
    parts = {"train": slice(3), "val": slice(3, 4), "test": slice(4, 6)}
    arrays = {
        name.format(split): values[part]
        for split, part in parts.items()
        for name, values in zip(names, (X, Y[:, None]), strict=True)
    }
    images = load(tmp_path, arrays)
    assert images.classes == ("0", "1", "10")
    for split, part in parts.items():
        np.testing.assert_equal(held(images, split), (PLANES[part], list(map(str, Y[part]))))
    assert len(load(tmp_path, arrays, ignore="test").test) == 0


@pytest.mark.parametrize("images", [X, PLANES, X / 255, X.astype(np.float32), X.astype(np.int64)])
def test_any_order_of_axes_and_any_usual_range(tmp_path, images):
    assert (load(tmp_path, {"images": images, "labels": Y}).pixels.open() == PLANES).all()


@pytest.mark.parametrize("labels", [Y % 2, Y % 2 * 1.0, np.eye(2)[Y % 2], (Y % 2).astype("S")])
def test_labels_in_any_form(tmp_path, labels):
    assert held(load(tmp_path, {"images": X, "labels": labels}), "train")[1] == list("010010")


@pytest.mark.parametrize(("flag", "trained"), [("is_test", False), ("is_train", True)])
def test_plain_arrays_with_clients_and_a_flag_for_the_split(tmp_path, flag, trained):
    arrays = {
        "x": X[..., 0],
        "y": Y,
        "site": [7, 7, 8, 8, 7, 9],
        flag: (np.arange(6) < 4) == trained,
    }
    images = load(tmp_path, arrays, columns={"client": "site", "split": flag})
    assert images.owners.tolist() == list("778879")
    np.testing.assert_equal(held(images, "test"), (PLANES[4:, :1], ["1", "10"]))


def test_high_depth_arrays_share_one_scale(tmp_path):
    deep = X[..., 0].astype(np.uint16) * 257
    deep[0] //= 32
    images = load(tmp_path, {"images": deep, "labels": Y})
    assert np.abs(images.pixels.open()[:, 0] - deep / 257).max() < 0.51
    narrow = {"images": X[..., 0].astype(np.uint16) + 30000, "labels": Y}
    with pytest.raises(FedNASError, match=r"lose their contrast.*dataset\.window"):
        load(tmp_path, narrow)
    assert (load(tmp_path, narrow, window=(30000, 30255)).pixels.open() == PLANES[:, :1]).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": np.ones((6, 3))}, "6 images several labels"),
        ({"labels": Y / 4}, "include 0.25"),
        ({"labels": np.where(Y, Y, np.nan)}, "train, row 0: the label is empty"),
        ({"labels": Y[:5]}, "6 images and 5 labels"),
        ({"labels": Y.astype(object)}, "holds Python objects"),
        ({"client": [1, 2]}, "'client' has 2 entries"),
        ({"split": Y > 0}, "does not say which split 1 is"),
        ({"images": np.zeros((6, 8, 8, 8))}, "Volumes"),
        ({"x": X}, r"no evident image.*dataset\.columns\.image"),
        ({"test_idx": [4, 5]}, "'test_idx' seems to belong to a split"),
        ({"is_valid": Y > 0}, r"dataset\.columns\.split=is_valid, or none"),
        ({"labels": Y % 3 - (Y == 10) * 2}, "'-1' may be a class"),
        ({"client": ["a"] * 5 + [""]}, "row 5: the client is empty"),
        ({"test_images": X}, "'test_images' has no labels"),
        ({"test_images": X, "test_labels": Y * 0 + 7}, r"has: '7'.*dataset\.ignore=\[test\]"),
    ],
)
def test_unclear_arrays_are_refused(tmp_path, arrays, message):
    with pytest.raises(FedNASError, match=message):
        load(tmp_path, {"images": X, "labels": Y} | arrays)


def test_sites_and_splits_that_the_arrays_mark_are_used(tmp_path):
    images = loaded("named_sites_ignored", tmp_path)
    assert images.owners[images.train.rows].tolist() == sorted(["north", "south", "west"] * 20)
    assert loaded("marks_ignored", tmp_path).test.rows.tolist() == list(range(70, 90))
    assert not len(loaded("marks_ignored", tmp_path, columns={"split": None}).test)
    images = load(tmp_path, {"x": X, "y": Y, "usage": ["Training"] * 5 + ["dev"], "hospital": Y})
    assert (images.val.rows.tolist(), set(images.owners)) == ([5], {"0", "1", "10"})


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({"who": Y[:5]}, {"columns": {"client": "who"}}, "'who' has 5 entries"),
        ({"who": [""] * 3}, {"columns": {"group": "who"}}, "'who' is empty"),
        ({"split_test": ["train"] * 3}, {}, "puts images of the split 'test' in training"),
        ({}, {"ignore": "tset"}, "leaves nothing out"),
        ({}, {"bits": 12}, "are for images of more than 8 bits"),
    ],
)
def test_no_setting_or_mark_is_passed_over(tmp_path, more, options, message):
    arrays = {"x_train": X[:3], "y_train": Y[:3], "x_test": X[3:], "y_test": Y[3:]}
    with pytest.raises(FedNASError, match=message):
        load(tmp_path, arrays | more, **options)


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused_unread(tmp_path):
    with ZipFile(tmp_path / "a.npz", "w", ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("images.npy", bytes(101_000_000))
    with pytest.raises(FedNASError, match=r"a\.npz unpacks to 101,000,000 bytes"):
        Npz(root=str(tmp_path / "a.npz"), image_size=8).read()


def test_another_file_is_refused(tmp_path):
    with pytest.raises(FedNASError, match=r"needs a file from numpy\.savez"):
        Npz(root=str(write(tmp_path / "a.npz", "text")), image_size=8).read()


def test_mnist_by_writer(real_data):
    path, columns = real_data / "mnist-by-writer.npz", {"client": "writer"}
    images = Npz(root=str(path), image_size=28, columns=columns, limit=2000).read()
    assert len(set(images.owners[images.train.rows])) == 539
    published = [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert np.bincount(images.test.labels).tolist() == published
