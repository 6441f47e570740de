"""Own images are split in proportion by class, and an addition moves hardly any."""

from pathlib import Path

import numpy as np
import pytest

from fednas.data.images import ImageSet, Pixels, Shard
from fednas.data.natural import Natural
from fednas.data.splits import make_federation, split_site
from tests.data.samples import picture, recompressed, save, write, write_images
from tests.data.test_leaks import load


def split(labels, groups=None, seed=0):
    """Each image's split: 0 for training, 1 for validation and 2 for testing."""
    rows = np.arange(len(labels))
    keys = (rows if groups is None else groups).astype(np.uint64)
    every, classes = Shard(rows, labels), tuple(map(str, range(labels.max() + 1)))
    images = ImageSet(
        Pixels(Path(), ""), classes, every, Shard.empty(), groups=groups, split_keys=keys
    )
    splits = np.full(len(labels), -1)
    for number, shard in enumerate(split_site(images, 0, "site", seed).shards):
        splits[shard.rows] = number
    assert splits.min() == 0
    return splits


@pytest.mark.parametrize("seed", range(10))
def test_each_class_is_within_an_image_of_its_share_and_an_addition_moves_few(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(3, 150, size=rng.integers(2, 8))
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    before = split(labels, seed=seed)
    for number, share in ((1, 0.1), (2, 0.2)):
        held = np.bincount(labels[before == number], minlength=len(sizes))
        assert np.abs(held - share * sizes).max() < 1
    after = split(np.append(labels, 0), seed=seed)
    assert np.count_nonzero(after[:-1] != before) <= 3
    assert np.count_nonzero(split(labels, seed=seed + 1) != before) > len(labels) / 4


def test_every_image_is_as_likely_to_be_tested():
    tested = np.mean([split(np.arange(40) % 2, seed=seed) == 2 for seed in range(300)], axis=0)
    assert np.abs(tested - 0.2).max() < 4 * np.sqrt(0.2 * 0.8 / 300)


@pytest.mark.parametrize("seed", range(5))
def test_patients_of_a_rare_class_reach_every_split_and_a_new_slice_moves_none(seed):
    patients = np.repeat(np.arange(50), 6)
    labels = ((patients < 10) & (np.arange(300) % 6 == 0)).astype(np.int64)  # one slice in six
    before = split(labels, patients, seed)
    assert np.bincount(before[labels == 1]).tolist() == [7, 1, 2]
    after = split(np.append(labels, 0), np.append(patients, 20), seed)
    assert np.array_equal(after, np.append(before, before[120]))


@pytest.mark.parametrize("seed", range(5))
def test_small_classes_stay_trainable_and_a_huge_group_blocks_no_other(seed):
    labels = np.arange(200) // 2
    splits = split(labels, seed=seed)
    assert (np.bincount(splits).tolist(), len(set(labels[splits == 0]))) == ([140, 20, 40], 100)
    groups = np.maximum(np.arange(100), 59)
    assert np.bincount(split(np.zeros(100, np.int64), groups, seed)).tolist() == [70, 10, 20]
    assert sorted(split(np.arange(3), seed=seed)) == [0, 1, 2]


def names_by_split(images, client):
    return [
        {images.names[row].removeprefix(f"{client.id}/") for row in shard.rows}
        for shard in client.shards
    ]


def test_a_real_site_splits_as_its_simulation_and_keeps_that_when_it_gains_an_image(tmp_path):
    root = tmp_path / "data"
    for site in ("north", "south"):  # both number their patients from 0
        write_images(root, *(f"{site}/{'ab'[n % 2]}/P{n % 20}_{n}.png" for n in range(40)))
    for n in range(20):
        save(root / f"west/{'ab'[n % 2]}/{n}.png", np.asarray(picture(n)))
        write(root / f"west/{'ab'[n % 2]}/{n + 20}.jpg", recompressed(picture(n)))
    together = load("folder", root, {})
    for client in make_federation(together, Natural(), 5, True).clients:
        site = load("folder", root / client.id, {})
        alone = names_by_split(site, split_site(site, client.index, client.id, 5))
        assert alone == names_by_split(together, client)

    grown = load("folder", write_images(root / "west", "a/00.png"), {})
    after = names_by_split(grown, split_site(grown, 2, "west", 5))
    assert sum(len(old - new) for old, new in zip(alone, after, strict=True)) <= 4


def test_a_site_with_mostly_one_image_of_a_class_still_holds_out_its_shares():
    labels = np.append(np.arange(97), [0, 1, 2])
    assert np.bincount(split(labels)).tolist() == [70, 10, 20]
