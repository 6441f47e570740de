"""A patient or a source that only the file's name tells stays in one split."""

import hashlib

import numpy as np
import pytest

from fednas.data.images import positions_by_name
from fednas.data.labels.name_groups import guess_groups
from fednas.errors import FedNASError
from tests import support
from tests.data import cases
from tests.data.samples import save, write_dicom, write_images
from tests.data.test_leaks import assert_apart, load


def files(form, sources=6, versions=3, classes=("cat", "dog")):
    """By path, the source that each file shows."""
    paths = {}
    for c, label in enumerate(classes):
        for n in range(sources):
            for k in range(versions):
                digest = hashlib.md5(f"{c} {n} {k}".encode()).hexdigest()
                ending = ["", "_flipped", "_flipped_dark"][k % 3]
                fields = {"id": 100 * c + n, "all": n * versions + k, "hash": digest}
                word = "abcdefghijkl"[6 * c + n % 6] * 3
                name = form.format(c=label, n=n, k=k, ending=ending, word=word, **fields)
                paths[f"{label}/{name}"] = (label, n)
    return paths


def guessed(paths, splits=None):
    labels = np.array([path.split("/")[0] for path in paths])
    groups = guess_groups(list(paths), labels, np.array(splits or ["train"] * len(paths)))
    members = positions_by_name(groups)
    return {frozenset(np.array(list(paths))[rows]) for name, rows in members.items() if name}


def true_groups(paths):
    return {frozenset(path for path in paths if paths[path] == s) for s in set(paths.values())}


@pytest.mark.parametrize(
    "form",
    [
        "IMG_{id}_jpg.rf.{hash}.jpg",
        "{n}_png.rf.{hash}.jpg",
        "clip{id}_mp4-{k}_jpg.rf.{hash}.jpg",
        "{c}-{id}-{k}.jpeg",
        "video{id}_frame{k:04}.png",
        "video{id}/frame_{k}.png",
        "{word} ({k}).JPG",
        "p{id}s{k}.png",
        "1.2.840.{id}.{k}",
        "{n}{ending}.png",
        "IMG_{id}{ending}.png",
    ],
)
def test_names_that_differ_only_in_their_last_part_are_a_group(form):
    paths = files(form)
    assert guessed(paths) == true_groups(paths)


@pytest.mark.parametrize(
    "form", ["{c}_{all}.jpg", "{all}.png", "n0{c}7_{all}.JPEG", "{hash}.jpg", "cam{k}_{id}.jpg"]
)
def test_a_class_or_a_camera_is_no_group(form):
    assert guessed(files(form)) == set()


def test_a_word_in_front_and_another_extension_make_versions_too():
    paths = [
        f"cat/{form.format(n)}" for n in range(9) for form in ("{}.png", "aug_{}.png", "{}.jpg")
    ]
    assert guessed(paths) == {frozenset(paths[at : at + 3]) for at in range(0, 27, 3)}


def test_a_rare_class_follows_the_others_and_a_cameras_files_do_not():
    patients = files("P{id}_{k}.png", classes=["cat"]) | files("R{n}_{k}.png", 2, 3, ["rare"])
    assert guessed(patients | {f"cat/IMG_{n}.png": n for n in range(30)}) == true_groups(patients)


def test_a_patient_with_two_classes_is_one_group():
    paths = files("P{n}_{c}{k}.png")
    assert sorted(map(len, guessed(paths))) == [6] * 6


def test_a_group_in_two_declared_splits_is_refused_unless_each_numbers_its_own():
    paths = list(files("P{id}_{k}.png"))
    with pytest.raises(FedNASError, match=r"(?s)P0… is in test and train.*dataset\.group=null"):
        guessed(paths, ["test"] + ["train"] * 35)
    assert guessed(paths + paths[:1], ["train"] * 36 + ["test"]) == guessed(paths)


def test_numbers_that_start_again_and_hashes_make_no_groups():
    paths = [f"{c}/{n}.png" for c, count in (("cat", 300), ("rare", 9)) for n in range(count)]
    assert guessed(paths + paths[:5], ["train"] * 309 + ["test"] * 5) == set()
    assert (
        guessed([f"cat/{hashlib.md5(b'%d' % n).hexdigest()[:8]}.jpg" for n in range(999)]) == set()
    )


def test_a_few_training_files_of_a_tested_source_join_it(tmp_path):
    paths = [f"train/{path}" for path in files("S{id}_{k}.png", versions=2)]
    paths += [f"test/cat/T{n}_0.png" for n in range(19)] + ["test/cat/S0_9.png"]
    images = load("folder", write_images(tmp_path / "data", *paths), {})
    assert set(images.names[images.test.rows]) == {*paths[:2], *paths[24:]}
    assert images.warnings[1].startswith("Moved 2 images")


@pytest.mark.parametrize("kind", ["folder", "table", "huggingface"])
def test_every_reader_of_files_keeps_a_patient_in_one_split_and_says_so(kind, tmp_path):
    paths = files("{c}-{id}-{k}.png", sources=12)
    root = write_images(tmp_path / "data", *paths)
    if kind == "table":
        root = cases.table(root, ["path,label", *(f"{path},{path[:3]}" for path in paths)])[1]
    images = load(kind, root, {})
    assert_apart(images, lambda row: paths[images.provenance(row).name])
    assert images.provenance(0) == ("cat/cat-0-0.png", "cat-0")
    assert images.warnings[0].startswith(
        "72 files whose names differ only in their last part form 24"
    )
    assert "cat" not in images.warnings[0]  # results may be shared, and names may be patients'
    assert load(kind, root, {"group": None}).groups is None


def test_a_pattern_takes_the_group_from_anywhere_in_the_name(tmp_path):
    paths = files("scan{k}_of_P{id}.png", sources=12)
    root = write_images(tmp_path / "data", *paths)
    pattern = support.settings("dataset=folder", r"dataset.group=of_(P\d{1,3})\.").dataset.group
    images = load("folder", root, {"group": pattern})
    assert_apart(images, lambda row: paths[images.provenance(row).name])
    assert images.provenance(0).group == "P0"

    write_images(root, "cat/other.png")
    with pytest.raises(FedNASError, match=r"(?s)1 of the 73 files.*other\.png.*\|\$"):
        load("folder", root, {"group": pattern})
    assert load("folder", root, {"group": f"{pattern}|$"}).provenance(0) == ("cat/other.png", "")
    with pytest.raises(FedNASError, match="regular expression"):
        support.settings("dataset=folder", "dataset.group=(P")
    with pytest.raises(FedNASError, match=r"and so does dataset\.group"):
        load(*cases.patients_in_folders(tmp_path / "named"), group=r"\d")


def test_a_converted_dicom_file_keeps_its_patient(tmp_path):
    for n in range(4):
        scan = write_dicom(
            tmp_path / f"data/{'ab'[n % 2]}/{n}.dcm",
            cases.X[n, ..., 0].copy(),
            PatientID=f"P{n // 2}",
        )
        save(scan.with_suffix(".png"), cases.X[n])
    images = load("folder", tmp_path / "data", {})
    assert images.groups.tolist() == ["P0", "P1", "P0", "P1"]
