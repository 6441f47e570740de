"""No image is both trained and tested on, and neither is a patient."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fednas.data.files.cache import cached_pixels, only_a_sample
from fednas.data.images import ImageSet, Shard
from fednas.data.labels.spelling import merge_classes
from fednas.data.natural import Auto, Natural
from fednas.data.reader import Reader
from fednas.data.splits import make_federation, split_site
from fednas.errors import FedNASError
from tests.data import cases
from tests.data.cases import FAULTY, X, Y, loaded, reader
from tests.data.samples import noise, save, write_dicom, write_images


def load(module, root, settings, **options):
    return reader(module, root, **settings | options).load()


def by_split(images, seed=0, personalized=True):
    partition = Auto(clients=2) if images.owners is None else Natural()
    federation = make_federation(images, partition, seed, personalized)
    shards = zip(*(client.shards for client in federation.clients), strict=True)
    train, val, test = (np.concatenate([shard.rows for shard in each]) for each in shards)
    return train, val, np.append(test, federation.test.rows)


def assert_apart(images, identity):
    for seed, personalized in ((0, True), (1, False)):
        splits = [set(map(identity, rows)) for rows in by_split(images, seed, personalized)]
        assert all(splits)
        assert len(set.union(*splits)) == sum(map(len, splits))


@pytest.mark.parametrize("name", [name for name in FAULTY if name.startswith("copies")])
def test_copies_stay_in_one_split_in_every_reader(name, tmp_path):
    images = loaded(name, tmp_path / "data")
    pixels = images.pixels.open()
    assert_apart(images, lambda row: pixels[row].tobytes())
    assert len(images.test) or sum(map(len, by_split(images))) == len(pixels)


def test_training_copies_of_declared_images_are_left_out_and_counted(tmp_path):
    images = loaded("copies_in_declared_splits", tmp_path)
    assert np.array_equal(images.pixels.open()[images.train.rows], X[20:].transpose(0, 3, 1, 2))
    assert len(images.test) == 20
    assert images.warnings == ("Left out 20 images that are copies of validation or test images.",)


def test_copies_with_different_labels_are_all_left_out(tmp_path):
    images = load(*cases.npz(tmp_path, x=X[[0, 1, 2, 3, 0, 0]], y=[0, 1, 0, 1, 0, 1]))
    assert images.train.rows.tolist() == [1, 2, 3]
    assert images.warnings == ("Left out 3 images that have copies with another label.",)
    with pytest.raises(FedNASError, match="Without the copies, fewer than two classes"):
        load(*cases.npz(tmp_path, x=X[[0, 0]], y=[0, 1]))


def test_a_copy_joins_two_patients_but_an_empty_slice_does_not_join_all(tmp_path):
    pixels, patients = X.copy(), np.arange(90) // 3
    pixels[::6], pixels[5] = 0, pixels[1]
    images = load(*cases.npz(tmp_path, x=pixels, y=Y, subject=patients))
    assert len(set(images.groups[images.train.rows])) == 29
    assert images.groups[0] == images.groups[3]
    assert images.warnings == ("Left out 15 images that show one picture in many groups.",)


def test_copies_are_known_at_their_full_size_and_in_any_format(tmp_path):
    large, root = np.kron(noise(0), np.ones((8, 8, 1), np.uint8)), tmp_path / "data"
    similar = large.copy()
    similar[30, 30, 0] ^= 1
    save(root / "a/1.png", large)
    save(root / "b/2.png", similar)
    images = load("folder", root, {})
    assert np.array_equal(*images.pixels.open())
    assert len(images.train) == 2  # exact copies with two labels would be left out
    with Image.open(save(root / "b/3.jpg", noise(1, 64))) as photo:
        photo.save(root / "b/4.png")
    contents = load("folder", root, {}).contents
    assert (len(set(contents)), contents[2]) == (3, contents[3])


class Mine(Reader):
    def read(self):
        rows = [*range(40), *range(10)]
        pixels = cached_pixels("mine", None, (50, 3, 8, 8), lambda: X[rows].transpose(0, 3, 1, 2))
        every, owners = Shard(np.arange(50), Y[:50]), np.resize(["Site A", "site_a", "B"], 50)
        return ImageSet(pixels, ("A", "a"), every[:45], every[45:], owners=owners)


def test_a_users_own_reader_gets_the_same_care():
    images = Mine(image_size=8).load()
    assert (images.classes, set(images.owners)) == (("A", "a"), {"site_a", "B"})
    assert images.train.rows.tolist() == [*range(5), *range(10, 45)]
    assert images.groups[0] == images.groups[40] != images.groups[1]
    assert images.source_sample.tolist() == sorted(images.ids[:40].tolist())
    assert len(Mine(image_size=8, limit=10).load().train) == 10
    assert (
        Mine(image_size=8, decoding=2).load().fingerprint()
        == Mine(image_size=8).read().fingerprint()
    )


@pytest.mark.parametrize("name", ["patient_in_dicom", "patient_column"])
def test_the_patient_is_the_group(name, tmp_path):
    patient = {X[n, ..., 0].tobytes(): n // 3 for n in range(60)}
    patient |= {noise(f"{n}.png")[..., 0].tobytes(): n // 3 for n in range(60)}
    images = loaded(name, tmp_path / "data")
    pixels = images.pixels.open()
    assert_apart(images, lambda row: patient[pixels[row, 0].tobytes()])


def test_an_image_and_its_mirror_image_are_one_group(tmp_path):
    images = loaded("mirrored_versions", tmp_path / "data")
    assert_apart(images, lambda row: np.sort(images.pixels.open()[row], axis=None).tobytes())


def test_a_patient_in_two_declared_splits_is_refused(tmp_path):
    for n, place in enumerate(["train/a", "train/b", "test/a"]):
        write_dicom(tmp_path / f"data/{place}/1.dcm", X[n, ..., 0].copy(), PatientID=f"P{n % 2}")
    with pytest.raises(FedNASError, match="'P0' is in test and train"):
        load("folder", tmp_path / "data", {})


def test_several_patient_columns_are_refused_and_an_empty_cell_is_alone(tmp_path):
    arrays = {"x": X[:5], "y": Y[:5], "lesion_id": ["L-1", "l_1", "", "", "007"]}
    images = load(*cases.npz(tmp_path, **arrays))
    assert list(map(len, images.group_positions(images.train))) == [2, 1, 1, 1]
    both = cases.npz(tmp_path, PatientID=["7", "7.0", "007", "8", "8"], **arrays)
    with pytest.raises(FedNASError, match=r"'PatientID', 'lesion_id'.*dataset\.columns\.group="):
        load(*both)
    assert load(*both, columns={"group": "PatientID"}).groups.tolist() == [
        "7",
        "7",
        "007",
        "8",
        "8",
    ]


def test_a_site_alone_gets_the_splits_that_a_simulation_gives_it(tmp_path):
    root = tmp_path / "data"
    write_images(root, *(f"plain/{name}/{n}.png" for name in ("cyst", "Clear") for n in range(9)))
    write_images(root, *(f"single/CYST/{n}.png" for n in range(12)))
    for n in range(20):
        name, grey = ["cyst", "clear"][n % 2], X[n + 20, ..., 0].copy()
        save(root / f"copies/{name}/{n}.png", X[n % 14])
        write_dicom(root / f"patients/{name}/{n}.dcm", grey, PatientID=f"P{n // 2}")
        write_dicom(root / f"nameless/{name}/{n}.dcm", 255 - grey, PatientID="anonymous")
    together = load("folder", root, {})
    clients = make_federation(together, Natural(), 3, True).clients
    sites = [reader("folder", root / each.id).load(one_site=True) for each in clients]
    classes, index = merge_classes(site.classes for site in sites)
    assert classes == together.classes == ("clear", "cyst")
    assert [site.groups is None for site in sites] == [False, True, False, True, True]
    for client, site in zip(clients, sites, strict=True):
        alone = split_site(site, client.index, client.id, 3)
        for ours, theirs in zip(alone.shards, client.shards, strict=True):
            assert np.array_equal(
                site.pixels.open()[ours.rows], together.pixels.open()[theirs.rows]
            )
            assert [index[site.classes[label]] for label in ours.labels] == theirs.labels.tolist()
    with pytest.raises(FedNASError, match="two or more"):
        load("folder", root / "single", {})


@pytest.mark.parametrize("name", [name for name in cases.SOUND if name != "sites_in_folders"])
def test_ids_are_the_same_at_any_size_limit_and_place(name, tmp_path):
    whole = loaded(name, tmp_path / "here", limit=None)
    part = loaded(name, tmp_path / "there", image_size=9, limit=12)
    assert (whole.ids.dtype, len(set(whole.ids))) == (np.uint64, len(whole.pixels.open()))
    assert len(part.ids) == len(part.pixels.open())
    label = dict(zip(whole.ids[whole.train.rows], whole.train.labels, strict=True))
    assert [label[each] for each in part.ids[part.train.rows]] == part.train.labels.tolist()
    assert np.array_equal(part.source_sample, whole.source_sample)
    assert name == "landmarks" or whole.source_sample.tolist() == sorted(whole.ids.tolist())[:128]
    assert replace(whole, ids=None, source_sample=None).fingerprint() == whole.fingerprint()


def test_a_dry_run_knows_every_id_and_every_copy_of_a_file(tmp_path):
    for n in range(140):
        save(tmp_path / f"data/{'ab'[n % 2]}/{n}.png", noise(n % 100))
    with only_a_sample():
        dry = load("folder", tmp_path / "data", {})
    real = load("folder", tmp_path / "data", {})
    assert (len(dry.pixels.open()), dry.ids.tolist()) == (64, real.ids.tolist())
    np.testing.assert_equal(by_split(dry), by_split(real))
