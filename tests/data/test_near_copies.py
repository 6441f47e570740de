"""A copy that was rescaled or compressed again stays with its original."""

import io

import numpy as np
import pytest
from PIL import Image

from fednas.data.labels.near_copies import find_near_copies, thumbnail
from tests.data import cases
from tests.data.samples import picture, recompressed, save, write
from tests.data.test_leaks import assert_apart, load

COUNT = 30


def copy_of(number):
    with Image.open(io.BytesIO(recompressed(picture(number)))) as small:
        return np.asarray(small.resize((48, 48)))


# Image n + COUNT is a copy of image n, and the first two have another label than their copies.
PIXELS = np.stack([*(np.asarray(picture(n)) for n in range(COUNT)), *map(copy_of, range(COUNT))])
LABELS = np.array([1, 0, *(n % 2 for n in range(2, 2 * COUNT))])


def in_files(folder):
    for n in range(COUNT):
        save(folder / f"north/{LABELS[n]}/{n}.png", PIXELS[n])
        site = "south" if n < 12 else "north"
        write(folder / f"{site}/{n % 2}/{n + COUNT}.jpg", recompressed(picture(n)))
    return "folder", folder, {}


@pytest.mark.parametrize(
    "build",
    [
        in_files,
        lambda folder: cases.npz(folder, x=PIXELS, y=LABELS),
        lambda folder: cases.tensors({"n": (PIXELS.transpose(0, 3, 1, 2), LABELS)}),
    ],
)
def test_it_shares_its_originals_split_at_any_size_and_is_never_dropped(build, tmp_path):
    data = build(tmp_path / "data")
    images = load(*data)

    def original(row):
        return int(images.provenance(row).name.split(".")[0].replace("/", " ").split()[-1]) % COUNT

    assert (len(images.train), len(images.group_positions(images.train))) == (2 * COUNT, COUNT)
    assert_apart(images, original)
    assert load(*data, image_size=20).groups.tolist() == images.groups.tolist()


def test_a_training_copy_of_a_declared_test_image_joins_it(tmp_path):
    sites = np.array(["north", "south"] * 15 + ["south"] * 4)
    arrays = {"x": PIXELS[:34], "y": np.arange(34) // 2 % 2, "is_test": np.arange(34) >= 30}
    images = load(*cases.npz(tmp_path, client=sites, **arrays))
    assert sorted(images.test.rows) == [0, 1, 2, 3, 30, 31, 32, 33]
    assert (len(images.train), set(images.owners[images.test.rows])) == (26, {"south"})
    assert images.warnings[0].startswith("Moved 4 images")


def test_two_patients_with_one_picture_share_a_split_and_keep_their_names(tmp_path):
    patients = [f"P{n // 3}" for n in range(33)]
    images = load(*cases.npz(tmp_path, x=PIXELS[:33], y=LABELS[:33], patient=patients))
    assert images.groups[0] == images.groups[30] != images.groups[3]
    assert [images.provenance(row).group for row in (0, 30)] == ["P0", "P10"]


def test_among_images_that_all_look_alike_only_a_far_closer_one_is_a_copy():
    rng = np.random.default_rng(0)
    scans = thumbnail(PIXELS[0].transpose(2, 0, 1)) + rng.normal(0, 2, (200, 1, 10, 10))
    scans[1] = scans[0] + rng.normal(0, 0.5, scans[0].shape)
    blank = np.zeros((5, 1, 10, 10))
    pairs = find_near_copies(np.concatenate([scans, blank]).round().astype(np.uint8))
    assert [(pair.first, pair.second) for pair in pairs] == [(0, 1)]


def test_a_gradual_change_does_not_chain_all_images_together(tmp_path):
    shares = np.linspace(0, 1, 90)[:, None, None, None]
    fading = (PIXELS[0] * shares + PIXELS[1] * (1 - shares)).astype(np.uint8)
    images = load(*cases.npz(tmp_path, x=fading, y=cases.Y))
    assert 1 < max(map(len, images.group_positions(images.train))) <= 12


def test_mnists_ones_do_not_use_up_its_allowance_of_one_false_join_in_200(real_data):
    with np.load(real_data / "mnist-by-writer.npz") as mnist:
        ones = mnist["images"][mnist["labels"] == 1]  # by far the most alike
    pairs = find_near_copies(np.stack([thumbnail(image[None]) for image in ones]))
    assert len({row for pair in pairs for row in (pair.first, pair.second)}) < 70_000 / 200
