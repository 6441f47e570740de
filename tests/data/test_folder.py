import os
import shutil

import numpy as np
import pytest

from fednas.config import composed
from fednas.config.settings import Settings
from fednas.data.folder import Folder
from fednas.errors import FedNASError
from fednas.running.experiment import run_experiment
from tests.data.samples import encoded, noise, write, write_images


def read(root, **options):
    return Folder(name="folder", root=str(root), image_size=8, **options).read()


def described(images):
    """Each image as split, site and class, in the order of their paths."""
    found = {}
    for split in ("train", "val", "test"):
        shard = getattr(images, split)
        for row, label in zip(shard.rows, shard.labels, strict=True):
            site = None if images.owners is None else images.owners[row]
            found[row] = (split, site, images.classes[label])
    return [found[row] for row in sorted(found)]


def trained(folder, site):
    return {f"{folder}/{name}/1.png": ("train", site, name) for name in ("cat", "dog")}


@pytest.mark.parametrize(
    "layout",
    [
        {"cat/1.png": ("train", None, "cat"), "dog/1.PNG": ("train", None, "dog")},
        {"car/1.png": ("train", None, "car"), "train/1.png": ("train", None, "train")},
        trained("A", "A") | {"B (2)/cat/1.png": ("train", "B (2)", "cat")},
        {"Test/cat/1.png": ("test", None, "cat")} | trained("Train", None),
        trained("train/A", "A") | {"valid/A/dog/1.png": ("val", "A", "dog")},
        {"A/test/cat/1.png": ("test", "A", "cat")} | trained("A/train", "A"),
        {"test/cat/1.png": ("test", "", "cat")} | trained("train/A", "A"),
        {"cat/images/1.png": ("train", None, "cat"), "dog/Images/1.png": ("train", None, "dog")},
        trained("Ko\u0308ln", "Köln") | trained("Ulm", "Ulm"),
    ],
)
def test_layouts(tmp_path, layout):
    images = read(write_images(tmp_path / "data", *layout))
    assert described(images) == list(layout.values())
    assert (images.pixels.open().transpose(0, 2, 3, 1) == [noise(name) for name in layout]).all()


def test_a_class_that_a_site_lacks_keeps_its_index(tmp_path):
    images = read(
        write_images(tmp_path / "data", "A/x/1.png", "A/z/1.png", "B/y/1.png", "B/z/1.png")
    )
    assert images.train.labels.tolist() == [0, 2, 1, 2]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/1.png", "b/1.png", "preview.png"], r"(?s)1 of the 3 images.*preview\.png"),
        (["a/1.png", "b/1.png", "b/old/1.png"], r"(?s)1 of the 3 images.*old"),
        (["train/a/1.png", "train/b/1.png", "test/9.png"], r"(?s)1 of the 3 images.*9\.png"),
        (["A/a/1.png", "B/b/1.png", "test/a/9.png"], r"(?s)1 of the 3 images.*9\.png"),
        (["w/x/y/1.png"], "do not fit the layout"),
        (["1.png", "2.png"], "do not fit the layout"),
        (["train/1.png", "test/1.png"], "name splits, but no classes"),
        (["test/a/1.png", "test/b/1.png"], "no training images"),
        (["A/a/1.png", "B/b/1.png"], "no two sites share a class"),
        (["a/1.png"], "two or more"),
        (["a/1.nii", "b/1.nii"], "holds no images.*2 .nii"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, names, message):
    with pytest.raises(FedNASError, match=message):
        read(write_images(tmp_path / "data", *names))


def test_a_file_is_no_folder(tmp_path):
    with pytest.raises(FedNASError, match="use dataset=table"):
        read(write(tmp_path / "labels.csv", "path,label"))


def test_hidden_files_are_passed_over_and_others_counted(tmp_path, messages):
    root = write_images(tmp_path / "data", "a/1.png", "b/1.png", ".git/1.png", "__MACOSX/a/1.png")
    for name in ("a/._1.png", "a/Thumbs.db", "a/x.txt", "b/y.TXT", "notes.pdf"):
        write(root / name, "text")
    write(root / "DICOMDIR", bytes(128) + b"DICM")
    assert len(read(root).train) == 2
    assert "1 .pdf, 2 .txt, 1 without extension." in messages[0]
    assert len(messages) == 1


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_links_are_followed_but_not_in_circles(tmp_path):
    root = write_images(tmp_path / "data", "a/1.png")
    (root / "b").symlink_to(write_images(tmp_path / "elsewhere", "1.png"))
    (root / "a/up").symlink_to(root)
    assert described(read(root)) == [("train", None, "a"), ("train", None, "b")]


def test_bad_images_are_listed_together_or_skipped(tmp_path, messages):
    root = write_images(tmp_path / "data", "a/1.png", "a/3.png", "b/2.png")
    clean = read(root).fingerprint()
    write(root / "a/2.png", encoded(0)[:60])
    write(root / "b/1.jpg", "")
    with pytest.raises(FedNASError, match=r"(?s)2 of the 5.*2\.png.*1\.jpg.*skip_bad=true"):
        read(root)

    for _ in ("decoded", "from the cache"):
        assert read(root, skip_bad=True).fingerprint() == clean
        assert "Skipped 2 images" in messages.pop()


def test_skipping_cannot_leave_nothing(tmp_path):
    for name in ("train/a/1.png", "train/b/1.png"):
        write(tmp_path / "data" / name, "")
    with pytest.raises(FedNASError, match="2 of the 2 images"):
        read(tmp_path / "data", skip_bad=True)
    with pytest.raises(FedNASError, match="No training image"):
        read(write_images(tmp_path / "data", "test/a/1.png"), skip_bad=True)


def test_the_data_is_known_by_its_content(tmp_path):
    root = write_images(tmp_path / "data", "a/1.png", "b/1.png")
    before = read(root)
    assert read(shutil.copytree(root, tmp_path / "moved")).fingerprint() == before.fingerprint()
    write(root / "b/1.png", encoded("other", side=9))
    assert read(root).fingerprint() != before.fingerprint()


def test_the_limit_leaves_every_site_a_share_and_the_test_set_whole(tmp_path):
    names = [
        f"train/{s}/{c}/{n}.png" for s in "AB" for c in "xy" for n in range(6 if s == "A" else 3)
    ]
    images = read(write_images(tmp_path / "data", *names, "test/x/1.png"), limit=6)
    assert images.owners[images.train.rows].tolist() == list("AAAABB")
    assert (np.bincount(images.train.labels).tolist(), len(images.test)) == ([3, 3], 1)


@pytest.mark.parametrize("dataset", ["folder", "table"])
@pytest.mark.parametrize("mode", ["global", "personalized", "retrain"])
def test_the_defaults_suit_unbalanced_data_on_a_laptop(dataset, mode):
    settings = Settings.checked(composed([f"dataset={dataset}", f"mode={mode}", "baseline=fedavg"]))
    assert (settings.select, settings.dataset.size) == ("balanced_accuracy", (128, 128))
    assert (settings.partition.name, settings.model.name) == ("auto", "resnet18")
    assert not settings.dataset.augment.flip


def test_sites_become_the_clients_of_a_run(tmp_path):
    names = [
        f"{s}/{site}/{c}/{n}.png"
        for s in ("train", "test")
        for site in ("Süd", "007")
        for c in "xy"
        for n in range(5)
    ]
    root = write_images(tmp_path / "X-rays (2024)", *names)
    overrides = "dataset=folder dataset.image_size=8 mode=personalized baseline=fedavg model=cnn"
    overrides += " rounds=1 device=cpu executor=inline logger=none report=false"
    config = composed([*overrides.split(), f"dataset.root={root}", f"out={tmp_path / 'run'}"])
    clients = run_experiment(Settings.checked(config)).results["clients"]
    counts = [(each["id"], each["train"], each["val"], each["test"]) for each in clients]
    assert counts == [("007", 9, 1, 10), ("Süd", 9, 1, 10)]
