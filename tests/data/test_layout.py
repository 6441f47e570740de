"""Folders that would teach another task than the one that is meant."""

import re

import numpy as np
import pytest

from fednas.data.folder import Folder
from fednas.errors import FedNASError
from tests.data.samples import noise, save, write_images
from tests.data.test_folder import described

MASK = np.pad(np.full((4, 4), 255, np.uint8), 2)
CLASSES = ("cyst", "solid")


def load(root, **options):
    return Folder(name="folder", root=str(root), image_size=8, **options).load()


def filled(root, *forms):
    """Each form for both classes and two ids. The id is the class's own, as {own}, or a number."""
    names = [f.format(c=c, n=n, own=f"{c[0]}{n}") for f in forms for c in CLASSES for n in (1, 2)]
    return write_images(root / "data", *names)


def test_a_level_that_only_holds_the_images_is_passed_over(tmp_path):
    images = load(filled(tmp_path, "train/{c}/images/{n}.png", "val/{c}/{n}.png"))
    assert described(images) == [
        (s, None, c) for s in ("train", "val") for c in CLASSES for _ in "12"
    ]


@pytest.mark.parametrize(
    ("forms", "message"),
    [
        (["train/{c}/raw/{n}.png", "val/{c}/{n}.png"], "Every training.*site 'cyst', class 'raw'"),
        (["{c}/raw/{n}.png"], "Every training.*site 'cyst', class 'raw'"),
        (["train/{c}/{n}.png", "val/images/{own}.png"], "4 of the 4 validation.*has: 'images'"),
        (["{c}/patient-{own}/1.png"], "class 'patient-c1'. But no two sites share a class"),
        (["{c}/images/{n}.png", "{c}/depth/{n}.png"], "taken for a class.*class 'images'"),
        (["images/{c}/{n}.png", "depth/{c}/{n}.png"], "taken for a class.*site 'images'"),
        (["dicom/{c}/{n}.png", "png/{c}/{n}.png"], "taken for a class.*site 'dicom'"),
        (["{c}/train/{n}.png", "{c}/test/{n}.png"], "name splits, but no classes"),
    ],
)
def test_a_level_taken_for_the_wrong_thing_is_refused_with_its_reading(tmp_path, forms, message):
    with pytest.raises(FedNASError, match=rf"{message}.*dataset\.layout"):
        load(filled(tmp_path, *forms))


@pytest.mark.parametrize(
    ("layout", "forms", "expected"),
    [
        ("class", ["train/{c}/raw/{n}.png", "val/{c}/{n}.png"], [("train", None), ("val", None)]),
        ("class", ["{c}/train/{n}.png", "{c}/test/{n}.png"], [("train", None), ("test", None)]),
        ("class/site", ["{c}/A/{n}.png", "{c}/B/{n}.png"], [("train", "A"), ("train", "B")]),
        ("any/class", ["2023/{c}/{n}.png", "2024/{c}/{n}.png"], [("train", None)]),
        ("site/class", ["train/A/{c}/{n}.png", "test/{c}/{n}.png"], [("train", "A"), ("test", "")]),
    ],
)
def test_the_layout_can_be_told(tmp_path, layout, forms, expected):
    images = load(filled(tmp_path, *forms), layout=layout)
    assert set(described(images)) == {(*each, name) for each in expected for name in CLASSES}
    assert len(described(images)) == 8


def test_folders_can_name_patients(tmp_path):
    root = filled(tmp_path, "{c}/{own}/a.png", "{c}/{own}/b.png")
    images = load(root, layout="class/group")
    assert images.groups.tolist() == ["c1", "c1", "c2", "c2", "s1", "s1", "s2", "s2"]
    assert load(root, layout="site/class").classes == ("c1", "c2", "s1", "s2")
    with pytest.raises(FedNASError, match="do not fit the layout site/class/group"):
        load(root, layout="site/class/group")
    with pytest.raises(ValueError, match="should name the levels"):
        load(root, layout="site/label")


@pytest.mark.parametrize(
    ("image", "extra", "is_mask"),
    [
        ("{c}/images/{n}.png", "{c}/masks/{n}.png", True),
        ("images/{c}/{n}.png", "labels/{c}/{n}.png", True),
        ("{c}/{n}.png", "{c}/thumbnails/{n}.png", False),
        ("{c}/{n}.png", "{c}_GT/{n}.png", True),
        ("{c}/{c} ({n}).png", "{c}/{c} ({n})_mask.png", True),
        ("{c}/{n}.png", "{c}/{n}_mask_1.png", True),
        ("{c}/{n}.png", "{c}/mask-{n}.png", True),
        ("{c}/{n}.png", "{c}/{n}.thumb.png", False),
        ("{c}/{n}.png", "{c}/{n}_lesion.png", True),
        ("{c}/{n}_img.png", "{c}/{n}_seg.png", False),
        ("{c}/{n}.bmp", "{c}/{n}.png", True),
    ],
)
def test_masks_are_refused_with_a_setting_that_leaves_just_them_out(
    tmp_path, image, extra, is_mask
):
    root = filled(tmp_path, image)
    clean = load(root)
    for name in (extra.format(c=c, n=n) for c in CLASSES for n in (1, 2)):
        save(root / name, MASK if is_mask else noise(name))
    with pytest.raises(FedNASError, match="4 of the 8 files seem to be masks") as refusal:
        load(root)
    patterns = re.search(r'"dataset\.ignore=\[(.*)\]"', str(refusal.value))[1].split(",")
    images = load(root, ignore=patterns)
    assert (images.fingerprint(), images.classes) == (clean.fingerprint(), CLASSES)


@pytest.mark.parametrize(
    "names",
    [
        ["mask/1.png", "mask/2.png", "no_mask/1.png", "no_mask/2.png"],
        ["face/1.png", "face/2.png", "face_mask/1.png", "face_mask/2.png"],
        ["a/1.png", "a/with_mask_7.png", "b/1.png", "b/1_2.png", "b/12.png"],
    ],
)
def test_a_name_alone_makes_no_mask(tmp_path, names):
    images = load(write_images(tmp_path / "data", *names))
    assert (len(images.train), images.warnings) == (len(names), ())


@pytest.mark.parametrize(
    ("ignore", "left"),
    [("OLD", 4), ("old/", 4), ("**/old/**", 4), ("cyst/old", 6), (["1.png", "s*/old"], 3)],
)
def test_a_pattern_fits_any_part_of_a_path_below_the_root(tmp_path, ignore, left):
    root = filled(tmp_path / "old", "{c}/{n}.png", "{c}/old/{n}.png")
    assert len(load(root, ignore=ignore, layout="class").train) == left
    with pytest.raises(FedNASError, match=r"no images that dataset\.ignore leaves"):
        load(root, ignore="*.png")
