import hashlib
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from fednas.data import huggingface
from fednas.data.huggingface import HuggingFace
from fednas.data.natural import Natural
from fednas.data.splits import make_federation
from fednas.errors import FedNASError
from tests.data.samples import encoded, noise, write, write_images


def rows(names, **columns):
    import datasets

    files = [{"bytes": encoded(name) if name != "!" else b"!", "path": None} for name in names]
    made = datasets.Dataset.from_dict({"img": files, **columns})
    made = made.cast_column("img", datasets.Image())
    if "character" in columns:
        made = made.cast_column("character", datasets.ClassLabel(names=["z", "a", "Z"]))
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
    with pytest.raises(FedNASError, match=r"(?s)the label is empty.*dataset\.ignore=\[test\]"):
        load(root)
    images = load(root, ignore="test")
    assert (images.classes, len(images.test)) == (("a", "z"), 0)


def test_a_saved_dataset_with_other_labels_and_a_bad_image(tmp_path):
    columns = {"tags": [[1], [1, 2], []], "cat": [1, 0, 0], "dog": [0, 1, 1]}
    rows("a!c", **columns).save_to_disk(root := tmp_path / "saved")
    for options, message in [
        ({}, r"no evident label.*dataset\.columns\.label"),
        ({"label": "tags"}, "several labels"),
        ({"label": "cat", "image": "dog"}, "no image files"),
        ({"label": "cat"}, "train, row 1: it is damaged"),
    ]:
        with pytest.raises(FedNASError, match=message):
            load(root, columns=options)
    images = load(root, columns={"label": ["cat", "dog"]}, skip_bad=True)
    np.testing.assert_equal(held(images, "train"), (list(map(noise, "ac")), ["cat", "dog"]))


def hub(monkeypatch, repository):
    """Stands in for the Hub's client, which makes a folder of links to files without extensions."""

    def snapshot_download(name, repo_type, revision, cache_dir, allow_patterns="*"):
        snapshot = cache_dir / "snapshots" / "0123"
        for file in filter(Path.is_file, repository.rglob(allow_patterns)):
            blob = cache_dir / "blobs" / hashlib.sha1(file.read_bytes()).hexdigest()
            if not (link := snapshot / file.relative_to(repository)).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(write(blob, file.read_bytes()))
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)


def test_a_repository_drops_no_file_silently_either(tmp_path, monkeypatch):
    names = ["cat/1.png", "cat/train_2.png", "dog/train_3.png"]
    hub(monkeypatch, write_images(tmp_path / "hub", *names))
    options = {"name": "huggingface", "repository": "a/b", "image_size": 8}
    with pytest.raises(FedNASError, match=r"(?s)leaves out 1 files.*cat/1\.png"):
        HuggingFace(**options).load()
    images = HuggingFace(**options, ignore="1.png").load()
    np.testing.assert_equal(held(images, "train"), (list(map(noise, names[1:])), ["cat", "dog"]))
    assert images.names.tolist() == names[1:]


def test_a_name_goes_to_the_library_and_a_mistyped_path_does_not(tmp_path, monkeypatch):
    import datasets

    asked, caches = [], set()

    def load_dataset(name, subset, revision, cache_dir):
        asked.append((name, subset, revision))
        caches.add(cache_dir)
        return {"train": rows("ab", label=[3, 4]), "extra": rows("c", label=[3])}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    hub(monkeypatch, write(tmp_path / "hub/README.md", "configs: data_files").parent)
    options = {"repository": "a/b", "subset": "c", "image_size": 8}
    with pytest.raises(FedNASError, match=r"dataset\.ignore=\[extra\]"):
        HuggingFace(**options, revision="d").load()
    assert HuggingFace(**options, revision="e", ignore="extra").load().classes == ("3", "4")
    assert len(caches) == 2  # or else one revision would stand in for the other, offline
    with pytest.raises(FedNASError, match=r"dataset\.repository"):
        load("patients/2024")
    assert asked == [("a/b", "c", "d"), ("a/b", "c", "e")]


def zipped(path, *names):
    path.parent.mkdir(exist_ok=True)
    with ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, encoded(path.stem + name))


def test_zipped_folders_are_read(tmp_path):
    zipped(tmp_path / "set/train.zip", "cat/1.png", "dog/1.png")
    zipped(tmp_path / "set/test.zip", "Dog/1.png")
    images = load(tmp_path / "set")
    trained = [noise("traincat/1.png"), noise("traindog/1.png")]
    np.testing.assert_equal(held(images, "train"), (trained, ["cat", "dog"]))
    np.testing.assert_equal(held(images, "test"), ([noise("testDog/1.png")], ["dog"]))


def test_no_file_is_dropped_silently(tmp_path):
    root = write_images(tmp_path / "words", "cat/1.png", "cat/train_2.png", "dog/train_3.png")
    with pytest.raises(FedNASError, match=r"(?s)leaves out 1 files.*cat/1\.png"):
        load(root)
    assert len(load(root, ignore="1.png").train) == 2
    root = write_images(tmp_path / "listed", "1.png", "2.png", "3.png")
    write(root / "metadata.csv", "file_name,label\n1.png,a\n2.png,b\n")
    with pytest.raises(FedNASError, match=r"(?s)leaves out 1 files.*3\.png"):
        load(root)
    root = stored(tmp_path, train=rows("ab", label=[0, 1]))
    rows("c", label=[0]).to_parquet(root / "more.parquet")
    with pytest.raises(FedNASError, match=r"more\.parquet"):
        load(root)


def test_femnist_keeps_its_classes_and_needs_no_tiny_writer(tmp_path):
    writers = [f"f{n % 3}" for n in range(60)] + ["f3", "f4", "f4", "f4"]
    made = rows(range(64), character=[0, 2] * 32, writer_id=writers, split=["train"] * 63 + ["val"])
    images = load(stored(tmp_path, train=made), columns={"client": "writer_id"}, limit=30)
    assert (images.classes, len(images.val)) == (("Z", "z"), 1)
    clients = make_federation(images, Natural(), 0, True).clients
    assert [client.id for client in clients] == ["f0", "f1", "f2"]


def test_an_empty_folder_and_a_missing_install_are_named(tmp_path, monkeypatch):
    with pytest.raises(FedNASError, match="Cannot load"):
        load(tmp_path)
    monkeypatch.setattr(huggingface, "find_spec", lambda name: None)
    with pytest.raises(FedNASError, match="pip install datasets"):
        load(tmp_path)
