from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fednas.data.images import ImageSet, Pixels, Shard
from fednas.data.natural import SplitSites
from fednas.data.splits import make_federation
from fednas.errors import FedNASError

ROWS = np.arange(240)
ALL = Shard(ROWS, ROWS % 2)
SITES = np.where(ROWS < 120, "north", "south")
IMAGES = ImageSet(Pixels(Path("unused"), ""), ("a", "b"), ALL, Shard.empty(), owners=SITES)


def test_each_site_becomes_equal_parts_with_its_own_mix():
    federation = make_federation(IMAGES, SplitSites(parts=3), 0, True, 0.25, 0.5)
    assert [each.id for each in federation.clients][2:4] == ["north-3", "south-1"]
    for client in federation.clients:
        assert set(SITES[client.train.rows]) == {client.id[:5]}
        assert client.class_counts(2).tolist() == [20, 20]
        assert list(map(len, client.shards)) == [10, 10, 20]
    assert federation.images is IMAGES


def test_groups_stay_whole_and_declared_images_stay_at_their_site():
    tested, groups = ROWS % 120 >= 96, (ROWS // 4).astype(str)
    images = replace(IMAGES, train=ALL[~tested], test=ALL[tested], groups=groups, declared=True)
    clients = make_federation(images, SplitSites(parts=2), 1, True).clients
    held = [set(groups[shard.rows]) for client in clients for shard in client.shards]
    assert sum(map(len, held)) == len(set(groups))
    for client in clients:
        assert (len(client.test), set(SITES[client.test.rows])) == (12, {client.id[:5]})


@pytest.mark.parametrize(
    ("images", "says"), [(IMAGES, "partition.parts=121"), (replace(IMAGES, owners=None), "lda")]
)
def test_refusals(images, says):
    with pytest.raises(FedNASError, match=says):
        make_federation(images, SplitSites(parts=121), 0, True)
