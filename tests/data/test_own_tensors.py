import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from fednas.data.own_tensors import OwnTensors, store
from fednas.errors import FedNASError

X = np.random.default_rng(0).integers(256, size=(6, 3, 8, 10), dtype=np.uint8)
Y = np.array([0, 2, 0, 2, 2, 0])


def read(*arguments, size=None, limit=None, **keywords):
    root, own_size = store(*arguments, **keywords)
    return OwnTensors(root=root, image_size=size or own_size, limit=limit).read()


def test_every_image_keeps_its_label_owner_and_split():
    clients = {"site10": (X[:2], Y[:2]), "site2": (X[2:4], Y[2:4])}
    images = read(clients, val={"site10": (X[4:5], Y[4:5])}, test=(X[5:], Y[5:]))
    pixels = images.pixels.open()
    assert images.classes == ("0", "1", "2")
    for shard, rows, owners in [
        (images.train, [2, 3, 0, 1], ["site2", "site2", "site10", "site10"]),
        (images.val, [4], ["site10"]),
        (images.test, [5], [""]),
    ]:
        assert np.array_equal(pixels[shard.rows], X[rows])
        assert np.array_equal(shard.labels, Y[rows])
        assert images.owners[shard.rows].tolist() == owners


@pytest.mark.parametrize(
    "pair",
    [
        (X / 255, Y.astype(float)),
        (torch.tensor(X / 255, dtype=torch.float32, requires_grad=True), torch.tensor(Y)[:, None]),
        ((X / 255).astype(np.float16), Y.astype(object)),
        (np.asfortranarray(X), Y.tolist()),
        (list(torch.tensor(X)), Y.astype(np.uint8)),
        TensorDataset(torch.tensor(X), torch.tensor(Y)),
    ],
)
def test_the_same_content_has_the_same_name_in_any_form(pair):
    assert store([pair]) == store({0: (X, Y)})


def test_any_change_of_content_changes_the_name():
    brighter = X.copy()
    brighter[-1, -1, -1, -1] ^= 1
    names = [
        store({"a": (X, Y)}),
        store({"b": (X, Y)}),
        store({"a": (brighter, Y)}),
        store({"a": (X, Y[::-1])}),
        store({"a": (X.reshape(6, 3, 10, 8), Y)}),
        store({"a": (X, Y)}, classes=["x", "y", "z"]),
        store({"a": (X[:4], Y[:4])}, test={"a": (X[4:], Y[4:])}),
    ]
    assert len({name for name, _ in names}) == len(names)


def test_labels_may_be_names():
    names = np.array(["t10", "t2", "t10", "t2", "t2", "t10"], dtype=object)
    assert read([(X, names)]).classes == ("t2", "t10")
    images = read([(X[:, 0], names)], classes=["t10", "unseen", "t2"])
    assert np.array_equal(images.train.labels, Y)
    assert images.pixels.open().shape == (6, 1, 8, 10)


def test_the_clients_that_the_caller_names_stay_apart():
    root, size = store({"a": (X[:3], Y[:3]), "A": (X[3:], Y[3:])})
    assert set(OwnTensors(root=root, image_size=size).load().owners) == {"a", "A"}


def test_size_and_limit_apply():
    flat = np.full((6, 5, 8, 10), 7, dtype=np.uint8)
    images = read([(flat, Y), (flat, Y)], test=(flat, Y), size=16, limit=4)
    assert np.array_equal(images.pixels.open(), np.full((18, 5, 16, 16), 7))
    assert images.owners[images.train.rows].tolist() == ["0", "0", "1", "1"]
    assert len(images.test) == 6


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"clients": {}}, "Give each client's"),
        ({"clients": (X, Y)}, r"Give a pair \(images, labels\) for client '0'"),
        ({"clients": {1: (X, Y), "1": (X, Y)}}, "same as another's"),
        ({"clients": [(X.reshape(6, -1), Y)]}, r"shape \(6, 240\)"),
        ({"clients": [(X.transpose(0, 2, 3, 1), Y)]}, "Move the channels"),
        ({"clients": [(X[..., :6], Y)]}, "Enlarge"),
        ({"clients": [([X[0], X[1, :, 1:]], Y[:2])]}, "do not form one array"),
        ({"clients": [(X.astype(int), Y)]}, "are int64. Give uint8"),
        ({"clients": [(X.astype(float), Y)]}, "0 to 255.*Divide"),
        ({"clients": [(X / 128 - 1, Y)]}, "before normalising"),
        ({"clients": [(np.where(X.max() == X, np.nan, 0), Y)]}, "NaN"),
        ({"clients": [(X, Y), (X[:, :1], Y)]}, r"client '1' has shape \(1, 8, 10\)"),
        ({"clients": [(X, Y[:5])]}, "6 images and 5 labels"),
        ({"clients": [(X[:0], Y[:0])]}, "0 images"),
        ({"clients": [(X, np.eye(3)[Y])]}, "argmax"),
        ({"clients": [(X, Y - 1)]}, "include -1"),
        ({"clients": [(X, Y + 0.5)]}, "include 0.5"),
        ({"clients": [(X, Y * 10**9)]}, "Number the classes from 0"),
        ({"clients": [(X, Y * 0)]}, "Every image has the label 0"),
        ({"clients": [(X, ["a", None] * 3)]}, "mix names"),
        ({"clients": [(X, Y), (X, list("ababab"))]}, "one kind"),
        ({"clients": [(X, Y)], "classes": ["a", "b"]}, "label 2 of client '0'"),
        ({"clients": [(X, Y)], "classes": ["a", "b", "a"]}, "each name once"),
        ({"clients": [(X, Y)], "classes": 3}, "list of names"),
        ({"clients": [(X, Y)], "test": {"b": (X, Y)}}, "client 'b', who is not in clients"),
    ],
)
def test_wrong_tensors_are_refused_before_anything_is_stored(given, message, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDNAS_CACHE", str(tmp_path))
    with pytest.raises(FedNASError, match=message):
        store(**given)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "labels",
    [np.eye(3)[Y] + np.eye(3)[1], np.eye(3)[Y] * 0, np.stack([Y, Y + 1], 1), [[0, 1], *[[1]] * 5]],
)
def test_several_labels_are_refused_without_advice_that_would_drop_some(labels):
    with pytest.raises(FedNASError, match="An image has one label") as refusal:
        store([(X, labels)])
    assert "argmax" not in str(refusal.value)


def test_test_images_of_classes_that_are_never_trained_are_refused():
    with pytest.raises(FedNASError, match="no training image has: '3', '5'"):
        read([(X, Y)], test=(X, Y + 3))


def test_tensors_that_were_damaged_in_the_cache_are_refused_and_put_back():
    images = read([(X, Y)])
    images.pixels.path.write_bytes(images.pixels.path.read_bytes()[:-9] + bytes(9))
    with pytest.raises(FedNASError, match="gone or damaged"):
        OwnTensors(root=images.pixels.path.with_suffix(".json").name, image_size=8).read()
    assert np.array_equal(read([(X, Y)]).pixels.open(), X)
