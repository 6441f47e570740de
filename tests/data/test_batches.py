from itertools import islice

import numpy as np
import pytest
import torch

from fednas.data.augment import Augmentation
from fednas.data.batches import Feed
from fednas.data.images import Shard

PIXELS = np.arange(100, dtype=np.uint8).reshape(100, 1, 1, 1).repeat(2, axis=3)


def feed(count, client=0, **augmentation):
    """Every other image. An image's pixels and its label both give its row."""
    rows = np.arange(count) * 2
    raw = Augmentation(mean=(0,), std=(1 / 255,), **augmentation)
    return Feed(PIXELS, Shard(rows, rows), raw, 4, torch.device("cpu"), seed=0, client=client)


def rows(batches):
    batches = list(batches)
    for images, labels in batches:
        assert images[:, 0, 0, 0].round().tolist() == labels.tolist()
    return [row for batch in batches for row in batch.labels.tolist()]


def test_a_pass_has_every_image_once_with_the_last_batch():
    batches = list(feed(10).shuffled())
    assert [len(batch.labels) for batch in batches] == [4, 4, 2]
    assert len(feed(10)) == 3
    assert rows(batches) != sorted(rows(batches)) == list(range(0, 20, 2))


def test_a_last_batch_of_one_is_doubled_only_for_training():
    *_, last = feed(5).shuffled()
    first, second = last.labels
    assert first == second
    assert rows(feed(5, shift=1, cutout=2).in_order()) == [0, 2, 4, 6, 8]


def test_the_order_depends_on_the_client_and_the_keys_alone():
    feeds = [feed(20), feed(20), feed(20, client=1), feed(20).keyed(1), feed(20).keyed("other")]
    orders = [tuple(rows(each.shuffled())) for each in feeds]
    assert orders[0] == orders[1]
    assert len(set(orders)) == 4


def test_each_lap_of_a_cycle_is_shuffled_afresh():
    seen = rows(islice(feed(12).cycled(), 6))
    assert seen[:12] != seen[12:]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(0, 24, 2))


@pytest.mark.parametrize("fixed", [True, False])
def test_halves_are_disjoint_and_may_stay_the_same(fixed):
    early, late = (
        [set(half.shard.rows) for half in feed(21).keyed(round).halves(fixed)] for round in (1, 2)
    )
    assert [len(half) for half in early] == [11, 10]
    assert early[0] | early[1] == set(range(0, 42, 2))
    assert (early == late) == fixed


def test_a_lone_image_is_in_both_halves():
    assert [half.shard.rows.tolist() for half in feed(1).halves()] == [[0], [0]]
