import numpy as np
import pytest

from fednas.data.npz import Npz
from fednas.errors import FedNASError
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


def test_deep_arrays_share_one_scale(tmp_path):
    deep = X[..., 0].astype(np.uint16) * 257
    deep[0] //= 32
    images = load(tmp_path, {"images": deep, "labels": Y})
    assert np.abs(images.pixels.open()[:, 0] - deep / 257).max() < 0.51
    narrow = {"images": X[..., 0].astype(np.uint16) + 30000, "labels": Y}
    assert "dataset.window" in load(tmp_path, narrow).warnings[0]
    assert (load(tmp_path, narrow, window=(30000, 30255)).pixels.open() == PLANES[:, :1]).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": np.ones((6, 3))}, "6 images several labels"),
        ({"labels": Y / 4}, "include 0.25"),
        ({"labels": np.where(Y, Y, np.nan)}, "2 images have no label"),
        ({"labels": Y[:5]}, "6 images and 5 labels"),
        ({"labels": Y.astype(object)}, "holds Python objects"),
        ({"client": [1, 2]}, "'client' has 2 entries"),
        ({"split": Y > 0}, "does not say which split 1 is"),
        ({"images": np.zeros((6, 8, 8, 8))}, "Volumes"),
        ({"x": X}, r"does not say which is the image.*dataset\.columns\.image"),
        ({"test_images": X}, "'test_images' has no labels"),
        ({"test_images": X, "test_labels": Y * 0 - 1}, r"has: '-1'.*dataset\.ignore=\[test\]"),
    ],
)
def test_unclear_arrays_are_refused(tmp_path, arrays, message):
    with pytest.raises(FedNASError, match=message):
        load(tmp_path, {"images": X, "labels": Y} | arrays)


def test_another_file_is_refused(tmp_path):
    with pytest.raises(FedNASError, match=r"needs a file from numpy\.savez"):
        Npz(root=str(write(tmp_path / "a.npz", "text")), image_size=8).read()


def test_mnist_by_writer(real_data):
    path, columns = real_data / "mnist-by-writer.npz", {"client": "writer", "split": "is_test"}
    images = Npz(root=str(path), image_size=28, columns=columns, limit=2000).read()
    assert len(set(images.owners[images.train.rows])) == 539
    published = [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert np.bincount(images.test.labels).tolist() == published
