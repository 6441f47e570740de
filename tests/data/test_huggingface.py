import numpy as np
import pytest

from fednas.data import huggingface
from fednas.data.huggingface import HuggingFace
from fednas.errors import FedNASError
from tests.data.samples import encoded, noise


def rows(names, **columns):
    import datasets

    files = [{"bytes": encoded(name) if name != "!" else b"!", "path": None} for name in names]
    made = datasets.Dataset.from_dict({"img": files, **columns})
    made = made.cast_column("img", datasets.Image())
    if "character" in columns:
        made = made.cast_column("character", datasets.ClassLabel(names=["z", "a", "m"]))
    return made


def stored(tmp_path, **splits):
    for split, each in splits.items():
        each.to_parquet(tmp_path / "set" / "data" / f"{split}-00000-of-00001.parquet")
    return tmp_path / "set"


def load(root, **options):
    return HuggingFace(name="huggingface", root=str(root), image_size=8, **options).load()


def held(images, split):
    shard = getattr(images, split)
    pixels = images.pixels.open()[shard.rows].transpose(0, 2, 3, 1)
    return pixels, [images.classes[label] for label in shard.labels]


def test_parquet_files_with_class_names_clients_and_splits(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)  # and yet no host is asked
    train = rows("abc", character=[0, 1, 0], writer=["007", "7a", "007"])
    root = stored(tmp_path, train=train, validation=rows("d", character=[1], writer=["7a"]))
    images = load(root, columns={"client": "writer"})
    np.testing.assert_equal(held(images, "train"), (list(map(noise, "abc")), list("zaz")))
    np.testing.assert_equal(held(images, "val"), ([noise("d")], ["a"]))
    assert images.owners.tolist() == ["007", "7a", "007", "7a"]
    stored(tmp_path, train=rows("efg", character=[0, 1, 0], writer=list("xyz")))
    np.testing.assert_equal(held(load(root), "train")[0], list(map(noise, "efg")))


def test_a_hidden_test_set_is_refused_and_can_be_left_out(tmp_path):
    root = stored(tmp_path, train=rows("ab", character=[0, 1]), test=rows("c", character=[-1]))
    with pytest.raises(FedNASError, match=r"no label.*dataset\.ignore=\[test\]"):
        load(root)
    images = load(root, ignore="test")
    assert (images.classes, len(images.test)) == (("a", "z"), 0)


def test_a_saved_dataset_with_other_labels_and_a_bad_image(tmp_path):
    columns = {"tags": [[1], [1, 2], []], "cat": [1, 0, 0], "dog": [0, 1, 1]}
    rows("a!c", **columns).save_to_disk(root := tmp_path / "saved")
    for options, message in [
        ({}, r"does not say which is the label.*dataset\.columns\.label"),
        ({"label": "tags"}, "several labels"),
        ({"label": "cat", "image": "dog"}, "no image files"),
        ({"label": "cat"}, "train, row 1: it is damaged"),
    ]:
        with pytest.raises(FedNASError, match=message):
            load(root, columns=options)
    images = load(root, columns={"label": ["cat", "dog"]}, skip_bad=True)
    np.testing.assert_equal(held(images, "train"), (list(map(noise, "ac")), ["cat", "dog"]))


def test_a_name_goes_to_the_library_and_a_mistyped_path_does_not(tmp_path, monkeypatch):
    import datasets

    asked = []

    def load_dataset(name, subset, revision, cache_dir):
        asked.append((name, subset, revision))
        return {"train": rows("ab", label=[3, 4]), "extra": rows("c", label=[3])}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    images = HuggingFace(repository="a/b", subset="c", revision="d", image_size=8).load()
    assert images.classes == ("3", "4")
    assert images.warnings == ("Only train, validation and test are used, and not extra.",)
    with pytest.raises(FedNASError, match=r"dataset\.repository"):
        load("patients/2024")
    assert asked == [("a/b", "c", "d")]


def test_an_empty_folder_and_a_missing_install_are_named(tmp_path, monkeypatch):
    with pytest.raises(FedNASError, match="Cannot load"):
        load(tmp_path)
    monkeypatch.setattr(huggingface, "find_spec", lambda name: None)
    with pytest.raises(FedNASError, match="pip install datasets"):
        load(tmp_path)
